"""The Tune trial, as an actor of real Ray."""

import time


def test_a_process_that_tune_makes_for_a_job_and_never_uses_does_not_run_it(ray_cluster, tmp_path):
    import ray

    from ray_ood.backend.trainable import JobTrial

    class Job:
        def __reduce__(self):
            return (tmp_path / "begun").touch, ()

    actor = ray.remote(num_cpus=0)(JobTrial).remote(
        {"name": "job", "job": ray.cloudpickle.dumps(Job())}
    )
    try:
        ray.get(actor.get_config.remote())
        time.sleep(1)
        assert not (tmp_path / "begun").exists()
        # The first step only hands the job over. If it waited, the job could not begin.
        assert ray.get(actor.step.remote(), timeout=4) == {}
        while not ray.get(actor.step.remote()).get("done"):
            pass
        assert (tmp_path / "begun").exists()
    finally:
        ray.kill(actor)
