"""What must hold of any expansion of two runs."""

import pytest

from enumeration import assert_largest, assert_same, merged

SPLITS = (
    *("head", "layer", "token", "source", "order", "port", "through", "path"),
    *("through,port", "head,port", "token,head", "through,order", "source,port", "path,token"),
)


def assert_listed(paths, listing, k=25):
    """The ends, the largest paths, and each source's and last writer's sum are the listing's."""
    assert abs(listing.total) > 1e-6
    assert sum(path.value for path in listing.paths) == pytest.approx(listing.total, abs=1e-9)
    assert paths.ends == pytest.approx(listing.ends, abs=1e-9)
    assert abs(paths.error) < 1e-9
    values = merged(listing.paths)
    k = min(k, sum(abs(value) > 1e-9 for value in values.values()))
    top = paths.top(k, prove=True)
    assert top.proven
    assert_largest(top, values, k)
    writers = dict.fromkeys((path.writer for path in listing.paths), 0.0)
    for path in listing.paths:
        writers[path.writer] += path.value
    found = {row.name: row.value for row in paths.split("head")}
    assert_same(found, writers)
    return top


def assert_consistent(paths):
    """Every row of every question is the sum of its own pattern, and the rows add up."""

    def check(rows, patterns):
        assert rows
        sums = [float(paths.sum(pattern)) for pattern in patterns]
        assert sums == pytest.approx([row.value for row in rows], abs=1e-9), patterns

    for by in SPLITS:
        split = paths.split(by)
        rows = sorted(split, key=lambda row: -abs(row.value))
        rows = [*rows[:4], *rows[4:][-1:]]
        check(rows, [row.pattern for row in rows])
        if "through" not in by:
            assert sum(row.value for row in split) == pytest.approx(paths.total, abs=1e-9), by
        assert str(split)
    for result in (paths.tree(12), paths.top(8), paths.explain(5)):
        check(result.rows, [row.name for row in result])
        assert str(result)
    assert sum(row.value for row in paths.tree(12)) == pytest.approx(paths.total, abs=1e-9)
    assert paths.path(paths.top(1)[0].name).value == pytest.approx(paths.top(1)[0].value, abs=1e-9)
    graph = paths.graph(8)
    nodes = graph.rows[:-1]
    check(nodes, [str(graph._patterns.node(row.name)) for row in nodes])
    # With every step as a node, what lies within is all that starts at a node.
    whole = paths.graph(200)
    starts = " or ".join(str(whole._patterns.node(row.name)) for row in whole if row._is_source)
    assert whole.inside == pytest.approx(float(paths.sum(starts)), abs=1e-9)
    assert str(graph)
    assert paths.view(8)._html_file()
