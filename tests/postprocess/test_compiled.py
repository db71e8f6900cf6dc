import numba.core.caching

from topdown.postprocess.compiled import compiled


def test_a_loop_runs_where_no_folder_can_hold_its_cache(monkeypatch):
    def refuse(locator):
        raise PermissionError

    def double(number):
        return 2 * number

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)
    loop = compiled(double)
    assert loop(21) == 42
    assert loop.stats.cache_path is None
