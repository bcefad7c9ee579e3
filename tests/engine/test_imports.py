"""No module of the engine imports itself by way of others, even from inside a function."""

import graphlib

import grimp


def test_there_is_no_circle_of_imports():
    graph = grimp.build_graph("engine", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # which raises at a circle
    assert order.index("engine.frontend.ops.operands") < order.index("engine.frontend.tensor")
