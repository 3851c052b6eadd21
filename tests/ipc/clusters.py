"""Dask clusters for the tests: worker processes on loopback, with no dashboard."""

from tests.support.parts import need_module


def local_cluster(**options):
    return need_module("distributed").LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        **options,
    )
