from topdown.publish.inference.strata import alike_bounds as alike_bounds
