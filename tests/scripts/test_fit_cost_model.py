"""The script that fits NVIDIA's cost model finds rates that were planted."""

from dataclasses import replace

import fit_cost_model

from engine.kernels.gemm.epilogues import EpilogueCost
from engine.targets.nvidia.kernels.cost import RATES, cycles
from tests.engine.baselines import TARGETS


def test_the_fit_learns_a_slower_matrix_unit():
    target, cost, slower = TARGETS["sm_90"], EpilogueCost(), replace(RATES, warp_products=500)
    tilings = [fit_cost_model._graph_and_tilings(number, target)[1][::12] for number in (12, 16)]
    groups = [[(x, cost, 1e-9 * cycles(x, target, cost, slower)) for x in some] for some in tilings]
    found = fit_cost_model.fitted(groups, target)
    before, after = (fit_cost_model.judged(groups, target, rates)[0] for rates in (RATES, found))
    assert before > 0.1 and after < before / 5
    assert found.warp_products < 0.7 * RATES.warp_products
