"""The compiled core: pure functions of a plant and a planned method."""
