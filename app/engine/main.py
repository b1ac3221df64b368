"""The life of the engine's process."""

import contextlib
import faulthandler
import functools
import logging
import os
import time

from app.engine.service import Service
from app.process import Child, tune_allocators, tune_interpreter
from index.engine.drafting import Drafting
from index.engine.replica import Replica
from kernels.device import CPU, select_device

log = logging.getLogger("adframe")
_POLL_SECONDS = 0.5
_FROZEN_SECONDS = 120  # a call that hangs with the GIL stops this loop too, and the timer needs none
_FAULT_SECONDS = 5  # for so long callers and health checks are told the cause, and a passing fault can clear


def run(child: Child) -> None:
    child.orders.listener.close()
    with contextlib.ExitStack() as stack:
        if child.orders.sharded:
            from app.engine.shards import lead

            device, make_replica = stack.enter_context(lead(child.orders.settings))
        else:
            device = select_device(child.orders.settings.device)
            # A CPU's batches run mostly outside the interpreter, so there an edit may as well use it.
            drafting = None if device == CPU else stack.enter_context(contextlib.closing(Drafting()))
            make_replica = functools.partial(Replica, drafting=drafting)
        tune_allocators()
        service = Service(child.orders.root, child.orders.settings, child.orders.addresses, device, make_replica)
        tune_interpreter()
        stack.enter_context(service)
        child.ready(service.describe())
        well_at = time.monotonic()
        stack.callback(faulthandler.cancel_dump_traceback_later)
        while not child.stopping.wait(_POLL_SECONDS):
            faulthandler.dump_traceback_later(_FROZEN_SECONDS, exit=True)
            if not (fault := service.fault()):
                well_at = time.monotonic()
            elif time.monotonic() > well_at + _FAULT_SECONDS:
                log.critical("the engine ends: %s", fault)
                os._exit(1)  # its threads may never return from the device
