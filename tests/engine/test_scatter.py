import numpy as np
import pytest

from factorgraph.engine.program import Edge, Program, Scan, Send
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Spec


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("shape", [(3,), (5, 1), (7, 19)])
def test_an_array_of_positions_gathers_and_scatters(compiled, shape):
    rng = np.random.default_rng(0)
    where, source = rng.integers(6, size=(4, *shape)), rng.normal(size=(2, 6))
    index = Edge("index", Spec(shape, int), ("block",))
    given = Edge("given", Spec(), ("problem", "cell"))
    total = Edge("total", Spec(), ("problem", "cell"), fill=0.0)
    at = {"cell": index.at()}
    send = Send("square", np.square, [given.at(at)], total.at(at), add=True)
    runner = Runner(Program([Scan("problem", [Scan("block", [send])])]))
    workspace = runner.workspace(
        {"problem": 2, "block": 4, "cell": 6}, {index: where, given: source}
    )
    runner.run(workspace, compiled)
    np.testing.assert_allclose(
        workspace[total], source**2 * np.bincount(where.ravel(), minlength=6)
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_a_row_that_is_added_at_a_matrix_of_positions_broadcasts(compiled):
    index, total = Edge("index", Spec((2, 2), int)), Edge("total", Spec(), ("cell",), fill=0.0)
    send = Send("row", lambda: np.array([1.0, 2.0]), [], total.at(cell=index.at()), add=True)
    runner = Runner(Program([send]))
    workspace = runner.workspace({"cell": 4}, {index: [[0, 1], [2, 3]]})
    runner.run(workspace, compiled)
    assert workspace[total].tolist() == [1, 2, 1, 2]
