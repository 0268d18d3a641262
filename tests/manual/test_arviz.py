"""The manual's ArviZ calls also work on the README's model, which has more than 40 parameters."""

import arviz as az
import matplotlib.pyplot as plt
from manual.caps import capped
from manual.test_pages import PAGES, ROOT, python_blocks


def test_arviz_calls_work_on_the_readmes_model(request):
    plt.switch_backend("agg")
    request.addfinalizer(lambda: plt.close("all"))
    blocks = [(page, block) for page in PAGES for block in python_blocks(page) if "az." in block]
    namespace = {"az": az}
    with capped():
        exec(python_blocks(ROOT / "README.md")[0], namespace)
        namespace["fit"] = namespace["idata"].copy()
        for page, block in blocks:
            exec(compile(block, page, "exec"), namespace)
    assert len(az.summary(namespace["idata"])) > az.rcParams["plot.max_subplots"]
    assert {page.stem for page, _ in blocks} >= {"fitting", "priors", "results"}
    assert len(plt.get_fignums()) == sum(block.count("az.plot_") for _, block in blocks)
