"""A cluster's graph and elements must not grow with its job."""

from benchmarks.simulation import Scenario, simulate


def test_nine_times_the_files_give_the_same_graph_and_elements(tmp_path):
    small, large = (
        simulate(
            Scenario("keyed", tmp_path / str(step), 200 * step, (100 << 20) * step, 1 << 20),
            lambda function, *arguments: function(*arguments),
        )
        for step in (1, 9)
    )
    assert large["tasks"] > 8 * small["tasks"]
    assert large["graph, kB"] < 1.02 * small["graph, kB"]
    assert large["largest element, kB"] < 1.02 * small["largest element, kB"]
