"""The `embedshard` command, which is also `python -m embedshard_server`."""

import os
import signal
import sys
import threading

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_INTERRUPTED = 130  # which Typer also returns


def main() -> None:
    serving = sys.argv[1:2] == ["serve"]
    sys.unraisablehook = _repeat_interrupt
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or it adds lines of its own when a shard stops
    if sys.platform == "linux" and sys.argv[1:2] in (["serve"], ["demo"], ["reshard"]):
        from embedshard_server.ulimits import shortage

        if message := shortage():  # before NumPy and numba fail to load, with errors that hide the cause
            sys.exit(f"embedshard: {message}")
    try:
        for number in _STOP_SIGNALS:  # both unwind the stack, so that every command stops what it has started
            signal.signal(number, signal.default_int_handler)
        from embedshard_server import cli  # here, so that Ctrl-C is quiet while it loads

        status = cli.main()
    except KeyboardInterrupt:
        status = _INTERRUPTED
    if serving:  # a signal is its normal end, and another one must not kill it while Python exits
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        status = 0 if status == _INTERRUPTED else status
    sys.exit(status)


def _repeat_interrupt(ignored: "sys.UnraisableHookArgs") -> None:
    """Python drops a Ctrl-C that lands in a finalizer or a callback from C, as when numba loads compiled code."""
    if ignored.exc_type is KeyboardInterrupt:  # later, or it would land in this hook
        again = threading.Timer(0.02, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT))
        again.daemon = True
        again.start()
    else:
        sys.__unraisablehook__(ignored)


if __name__ == "__main__":
    main()
