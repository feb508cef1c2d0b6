"""Episodes, and logs as people save them."""

import csv
import dataclasses
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ipijax as ipi
from ipijax.problem.episode import Episode
from ipijax.readers import log_table
from ipijax.readers.read_log import MAX_BYTES, read_log

NAN = np.nan
COLUMNS: dict[str, Any] = {"time": "t", "states": ["x"], "actions": ["u"]}
Read = Callable[..., list[Episode]]


@pytest.fixture(params=[2, 1000], ids=["many chunks", "one chunk"])
def read(request: pytest.FixtureRequest, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Read:
    monkeypatch.setattr(log_table, "CHUNK_ROWS", request.param)

    def read_text(text: str | bytes, **options: Any) -> list[Episode]:
        path = tmp_path / "log.csv"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return read_log(path, **COLUMNS | options)

    return read_text


def table(episode: Episode) -> np.ndarray:
    return np.column_stack([episode.t, episode.x, episode.u])


def timed(*stamps: str) -> str:
    return "t;x;u\n" + "".join(f"{stamp};1;2\n" for stamp in stamps)


def test_episode_is_a_frozen_float64_copy() -> None:
    x = np.array([1.0, NAN, 3.0])
    episode = Episode([0, 1, 1], x, [[1, 2]] * 3)
    x[0] = 9
    assert_array_equal(table(episode), [[0, 1, 1, 2], [1, NAN, 1, 2], [1, 3, 1, 2]])
    assert episode.x.shape == (3, 1) and episode.u.dtype == np.float64 and episode.hold
    with pytest.raises(dataclasses.FrozenInstanceError):
        episode.hold = False  # type: ignore[misc]
    assert not dataclasses.replace(episode, hold=False).hold


@pytest.mark.parametrize(
    ("t", "x", "message"),
    [
        ([[0, 1, 2]], [1, 2, 3], r"t must have shape \(T,\)"),
        ([0, 1, 2], [1, 2], "x must have one row for each time"),
        ([0, 1, 2], np.zeros((2, 3)), "Transpose"),
        ([1, NAN, 0], [1, 2, 3], "backwards at row 2"),
        ([0, 1, 2], [1, np.inf, 3], "x is infinite at row 1"),
        (np.arange(3).astype("timedelta64[ms]"), [1, 2, 3], "seconds"),
    ],
)
def test_episode_refuses(t: Any, x: Any, message: str) -> None:
    with pytest.raises(ValueError, match=message):
        Episode(t, x, np.zeros(3))


@pytest.mark.parametrize(
    "text",
    [
        "t,x,u\n0,1.5,-2\n0.5,1234.5,3",
        "\ufeff T ; X ;U;\r\n0;1,5;-2;\r\n;;;\r\n\r\n0,5;1.234,5;3;\r\n",
        "u\tt\tx\r-2\t0\t1,5\r3\t0,5\t1 234,5\r",
        'Rig 3, "new\n\nt, x, u\ns, m, N\n0, "1.5", −2,,\n# pause\n5e-1, "1,234.5", +3\n',
        '# t,x,u,note\n0,1.5,-2,"two\nlines"\n0.5,1234.5,3\n',
    ],
)
def test_layouts(read: Read, text: str) -> None:
    (episode,) = read(text, hold=False)
    assert_array_equal(table(episode), [[0, 1.5, -2], [0.5, 1234.5, 3]])
    assert not episode.hold


def test_missing_values_are_kept_and_a_missing_time_is_a_break(read: Read) -> None:
    (episode,) = read("t,x,u\n,1,1\n,1,1\n0,,1\n1,2,N/A\n#N/A,3,4\n2,5")
    gap = [NAN] * 3
    assert_array_equal(table(episode), [gap, gap, [0, NAN, 1], [1, 2, NAN], gap, [2, 5, NAN]])


@pytest.mark.parametrize(
    "rows",
    [
        "b,0,1,0\nb,1,2,0\na,0,3,0\na,1,4,0",
        "b,0,1,0\na,0,3,0\nb,1,2,0\na,1,4,0",
        "#2,0,1,0\n,1,2,0\n#1,0,3,0\n,1,4,0",
    ],
)
def test_episodes_come_in_order_of_appearance(read: Read, rows: str) -> None:
    episodes = read("Run ID,t,x,u\n" + rows, episode="run_id")
    assert [e.x[:, 0].tolist() for e in episodes] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("first", "second", "seconds"),
    [
        ("2024-01-31 23:59:59.75", "2024-02-01 00:00:01", 1.25),
        ("2024-03-31T01:59:59+01:00", "2024-03-31T03:00:00+0200", 1),
        ("2024-01-01T00:00:00Z", "2024-01-01T00:00:00.000000001Z", 1e-9),
        ("31.01.2024 23:59:59,5", "01.02.2024 00:00:00,25", 0.75),
        ("1/31/24 11:59 PM", "2/1/24 12:01 AM", 120),
        ("01/02/2024 10:00:00", "01/02/2024 10:00:03", 3),
        ("Wed Jan 31 23:59:59 2024", "Thu Feb  1 00:00:00 2024", 1),
        ("31 January 2024", "1 February 2024", 86400),
        ("20240131235959", "20240201000000", 1),
        ("9:59:59", "10:00:00.5", 1.5),
        ("59:59.5", "60:00.0", 0.5),
        ("0 days 23:59:59", "1 days 00:00:01", 2),
    ],
)
def test_timestamps(read: Read, first: str, second: str, seconds: float) -> None:
    assert_allclose(read(timed(first, "", second))[0].t, [0, NAN, seconds], rtol=1e-12)


def test_options_settle_ambiguity(read: Read) -> None:
    dates = timed("01/02/2024", "02/02/2024")
    assert read(dates, dayfirst=True)[0].t[1] == 86400
    assert read(dates, dayfirst=False)[0].t[1] == 31 * 86400
    assert read(timed("0", "1.234"), decimal=".")[0].t[1] == 1.234
    assert read(timed("0", "1.234"), decimal=",")[0].t[1] == 1234
    assert read(timed("1.234", "2", "2.5"))[0].t[0] == 1.234
    assert read(timed("0", "250"), time_unit="ms")[0].t[1] == 0.25
    serial = read(timed("45303.5", "45303.5001"), time_unit="d")[0]
    assert_allclose(np.diff(serial.t), 8.64, rtol=1e-6)
    assert read("t,x,u,°C\n0,1,2,3".encode("cp1252"), encoding="cp1252")[0].u[0, 0] == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("t,x,u\n", "no rows"),
        ("t,x,u\n,1,2", "time column 't' is empty"),
        ("Title\nt,y,u\n0,1,2", "no column 'x'.*line 2 has 't', 'y', 'u'"),
        ("a;b;c\n0,5;1,5;2,5", "no column 't'.*'a', 'b', 'c'"),
        ("t,x,x,u\n0,1,2,3", "more than one column matches 'x'"),
        ('Title\nt,x,u,n\n1,1,1,"a\nb"\n\n,1,1\n0,1,1', "backwards on line 7.*line 3"),
        ("t,x,u\n0,1,2\n\n1,1,2\n2,high,2", "line 5, column 'x': 'high' is not a number"),
        ("t,x,u\n0,1e999,2", "line 2, column 'x': '1e999'"),
        ("t,x,u\n0,1,5,2", "line 2 has 4 cells"),
        ('t,x,u,n\n0,1,2,"a\n1,1,2,b\n', "line 2 opens a quote"),
        ("t;x;u\n0,5;1;2\n1;1.234;2", "line 3, column 'x': '1.234' is ambiguous.*decimal="),
        ('t,x,u\n0,"1,234",2', "line 2, column 'x': '1,234' is ambiguous.*decimal="),
        (timed("01/02/2024", "02/02/2024"), "line 3.*'02/02/2024' is ambiguous.*dayfirst="),
        (timed("45303.5", "45303.5001"), "line 2.*'45303.5'.*time_unit="),
        (timed("12:30", "12:31"), "line 2.*'12:30' is ambiguous"),
        (timed("2024-02-28", "2024-02-30"), "line 3.*'2024-02-30' is not a timestamp"),
        (timed("2024-01-01 10:00Z", "2024-01-01 11:00"), "line 3.*time zone"),
        ("t,x,u\n0,1,2".encode("utf-16"), "encoding="),
        pytest.param("x" * 1_000_002, "line 1 is over the limit", id="long line"),
    ],
)
def test_refusals(read: Read, text: str | bytes, message: str) -> None:
    with pytest.raises(ValueError, match=f"log.csv.*{message}"):
        read(text)


def test_a_blank_label_between_two_episodes_is_refused(read: Read) -> None:
    with pytest.raises(ValueError, match="line 4 has no episode label"):
        read("t,x,u,run\n0,1,1,a\n1,1,1,a\n2,1,1,\n3,1,1,b", episode="run")


def test_size_limit(tmp_path: Path) -> None:
    path = tmp_path / "sparse.csv"
    with path.open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 2 GiB"):
        read_log(path, **COLUMNS)
    path.unlink()


@pytest.mark.parametrize("seed", range(25))
def test_round_trip_is_exact(read: Read, seed: int) -> None:
    rng = np.random.default_rng(seed)
    count = rng.integers(2, 20)
    data = rng.normal(size=(count, 4)) * 10.0 ** rng.integers(-20, 20, size=(count, 4))
    data[:, 0] = np.cumsum(rng.random(count))
    data[:, 1:][rng.random((count, 3)) < 0.1] = NAN
    mark, gap = rng.choice([".", ","]), rng.choice(["", "NaN", "n/a"])
    order, trailing = rng.permutation(4), [""] * rng.integers(3)
    text = io.StringIO()
    text.write(rng.choice(["", "\ufeff", "Test rig; run 4\n\n"]))
    writer = csv.writer(text, delimiter=rng.choice(list(",;\t")))
    writer.writerow([*np.array([" T", "x 1", "X_2 ", "u"])[order], *trailing])
    for row in data[:, order].tolist():
        writer.writerow(
            [gap if np.isnan(v) else repr(v).replace(".", mark) for v in row] + trailing
        )
        writer.writerows([trailing] * rng.integers(2))
    (episode,) = read(text.getvalue(), states=["x1", "x2"])
    assert_array_equal(table(episode), data)


def _columns(path, **options):
    (log,) = ipi.read_log(path, states="x", actions="u", **options)
    return np.c_[log.t, log.x, log.u].tolist()


def test_other_containers_give_the_same_rows(tmp_path):
    table = pd.DataFrame({"t": [0, 0.5, 1], "x": [1.234, -2, 3e-5], "u": [True, False, True]})
    table.to_csv(tmp_path / "a.csv.gz", index=False)
    table.to_excel(tmp_path / "a.xlsx", index=False, startrow=2)
    (tmp_path / "a.txt").write_text("A test rig\n\n" + table.to_string(index=False))
    np.savetxt(tmp_path / "a.dat", table.astype(float), header="t x u")
    for name in ("a.csv.gz", "a.xlsx", "a.txt", "a.dat"):
        assert _columns(tmp_path / name, time="t") == table.astype(float).to_numpy().tolist()
        assert _columns(tmp_path / name, interval=0.5) == _columns(tmp_path / name, time="t")
    for name in ("b.gz", "b.xlsx"):
        (tmp_path / name).write_text("t,x,u\n0,1,2\n")
        with pytest.raises(ValueError, match="not what its name says"):
            _columns(tmp_path / name, time="t")


def test_spaces_do_not_hide_a_missing_cell_or_make_a_title_the_header(tmp_path):
    (tmp_path / "a").write_text("t x u\n0 1 2\n1   2\n")
    with pytest.raises(ValueError, match="line 3 has 2 cells"):
        _columns(tmp_path / "a", time="t")
    (tmp_path / "a").write_text("Log of t x u\nt,x,u\n0,1,2\n")
    assert _columns(tmp_path / "a", time="t") == [[0, 1, 2]]


def test_epoch_nanoseconds_keep_their_steps(tmp_path):
    rows = "".join(f"{1_700_000_000_123_456_789 + 10_000 * k},0,0\n" for k in range(50))
    (tmp_path / "a").write_text("t,x,u\n" + rows)
    times = np.array(_columns(tmp_path / "a", time="t", time_unit="ns"))[:, 0]
    np.testing.assert_allclose(np.diff(times), 1e-5, rtol=1e-12)
