"""Puts the hook in place. Launchers and data loaders import torch too, so no ring is made until a world is."""

from __future__ import annotations

import functools
import gc
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from . import _library, _lineage, _ray
from ._ranges import spell
from ._signals import raised_by_handler

_watching = False


def install() -> None:
    if not torch.distributed.is_available():
        return
    c10d = torch.distributed.distributed_c10d
    # new_group reaches the second of these through the module, so every alias of new_group is covered.
    for name, wrap in (("init_process_group", _making_world), ("_new_group_with_tag", _making_group),
                       ("split_group", _making_group), ("destroy_process_group", _destroying),
                       ("_abort_process_group", _aborting)):  # fmt: skip
        original = getattr(c10d, name, None)
        if original is not None:
            wrapped = wrap(original)
            for module in (c10d, torch.distributed, sys.modules.get("torch.distributed.device_mesh")):
                if getattr(module, name, None) is original:
                    setattr(module, name, wrapped)


def _guarded(action: Callable[..., None], *arguments: Any) -> None:
    try:
        action(*arguments)
    except Exception as error:
        if raised_by_handler(error):
            raise
        _library.lose_sight(error)


def _making_group(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        _guarded(_yield_threads)
        _guarded(_note_members, arguments[0] if arguments else keywords.get("ranks"))
        _library.joining(1)
        try:
            group = original(*arguments, **keywords)
            _guarded(_refresh_groups)
            return group
        except Exception:
            _library.departure(_library.LET_DOWN)
            raise
        finally:
            _library.joining(0)
            _library.joining_with(b"")

    return wrapped


def _yield_threads() -> None:
    if _watching:
        from . import _futures

        _futures.yield_threads()


def _note_members(ranks: Any) -> None:
    # Anything else may be an iterator that is the caller's to use up, or an error that is torch's to raise.
    if isinstance(ranks, (list, tuple, range)) and all(type(rank) is int for rank in ranks):
        _library.joining_with(spell(ranks))


def _making_world(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        try:
            given = inspect.signature(original).bind(*arguments, **keywords).arguments
        except TypeError:
            given = None
        if given is None or given.get("backend") == "fake" or torch.distributed.is_initialized():
            return original(*arguments, **keywords)
        _guarded(_open_ring, given)
        _library.joining(1)
        try:
            result = original(*arguments, **keywords)
            _guarded(_world_made, given)
            return result
        except Exception:
            _library.departure(_library.LET_DOWN)
            raise
        finally:
            _library.joining(0)

    return wrapped


def _destroying(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        _guarded(_note_destruction, arguments[0] if arguments else keywords.get("group"))
        return original(*arguments, **keywords)

    return wrapped


def _aborting(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        _guarded(_let_works_go)
        return original(*arguments, **keywords)

    return wrapped


def _let_works_go() -> None:
    """A Work that the hook holds would keep a destroyed group's sockets, threads and memory."""
    if _watching:
        from . import _futures, _stream_waits, _waits

        _futures.let_go()
        _waits.let_go()
        _stream_waits.let_all_go()


def _note_destruction(group: Any) -> None:
    if _watching:
        from . import _completions, _endings

        _completions.set_off()
        _let_works_go()
        if group is None or group is torch.distributed.group.WORLD:
            _library.left_world()
            _endings.note_destruction()


def _rendezvous(given: dict[str, Any]) -> str:
    """Where this job's ranks meet, as text that is the same on all of them."""
    store: Any = given.get("store")
    method = str(given.get("init_method") or "env://").partition("?")[0]
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "port"):
        return f"{store.host}:{store.port}"
    if hasattr(store, "path"):
        return str(store.path)
    if method != "env://":
        return method.partition("://")[2]
    return f"{os.environ['MASTER_ADDR']}:{os.environ.get('MASTER_PORT', '')}" if "MASTER_ADDR" in os.environ else ""


def _open_ring(given: dict[str, Any]) -> None:
    global _watching
    rank, world_size = int(given.get("rank", -1)), int(given.get("world_size", -1))
    if rank < 0 and os.environ.get("RANK", "").isdigit():
        rank = int(os.environ["RANK"])
    if not _watching:
        _lineage.note_side_world(rank, world_size, os.fsencode(_rendezvous(given)))
    _library.ray_run(_ray.run_id())
    if not _library.open_ring(rank, world_size, os.fsencode(_rendezvous(given))) or _watching:
        return
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from . import _dispatch, _endings, _followed, _kernels, _plugin, _replicas

    _watching = True
    _plugin.help_nccl_find_it()
    _endings.watch()
    _kernels.register()
    _dispatch.hide_from_dynamo(_count_step)
    register_optimizer_step_post_hook(functools.partial(_count_step, _followed.count_step, _replicas.note_step))
    gc.callbacks.append(_library.collection)


def _world_made(given: dict[str, Any]) -> None:
    if _watching:
        from . import _groups, _roles

        _open_ring({**given, "rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()})
        _groups.new_world()
        _roles.note_world()
        _library.note(_library.IN_WORLD)
        _refresh_groups()


def _refresh_groups() -> None:
    if _watching:
        from . import _groups, _lookout

        _groups.refresh()
        if _groups.on_nccl():
            _lookout.start()


def _count_step(count: Callable[[], None], note: Callable[[Any], None], optimizer: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _guarded(count)
        _guarded(note, optimizer)
