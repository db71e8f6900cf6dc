"""The modules can be read in some order, with none needing a later one."""

from graphlib import TopologicalSorter

import grimp


def test_there_is_no_circle_of_imports_even_for_annotations_or_inside_functions():
    graph = grimp.build_graph("topdown", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # A CycleError names the circle.
    assert order.index("topdown.geography.tree") < order.index("topdown.pipeline.design")
    assert any(module.startswith("topdown.postprocess.") for module in order)
