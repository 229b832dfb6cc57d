from support.trainer.dcp_ranks import on_ranks


def test_gradients_are_reduced_under_lightnings_trainer(lab):
    for of_the_wrapper, of_the_model in on_ranks(lab, 2, "support.trainer.dcp_lightning", "errors()"):
        assert len(of_the_wrapper) == len(of_the_model) > 1
        assert max(of_the_wrapper + of_the_model) < 1e-5
