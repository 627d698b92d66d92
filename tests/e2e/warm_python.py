"""A Python that has imported torch already, which saves each test process several seconds.

    warm_python.py --serve SOCKET [MODULE...]    imports torch and the modules, then forks once for each client
    warm_python.py SOCKET SCRIPT [ARGUMENT...]   stands for `python SCRIPT ARGUMENT...`

The forked process takes the client's folder, environment and standard streams; the client ends as that process does.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import types

PRELOADED = ["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.utils.checkpoint"]
MAX_REQUEST = 1 << 20


def open_socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def ask(address, arguments):
    server = open_socket()
    server.connect(address)
    request = {"arguments": arguments, "folder": os.getcwd(), "environment": dict(os.environ)}
    socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2])
    process = int(server.recv(32))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: os.kill(process, number))
    status = int(server.recv(32))
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def supervise(client, process):
    """Tells the client how the process ended, or ends it if the client goes first."""
    client.send(str(process).encode())
    while not (ended := os.waitpid(process, os.WNOHANG))[0]:
        if select.select([client], [], [], 0.02)[0]:
            os.kill(process, signal.SIGKILL)
    with contextlib.suppress(OSError):
        client.send(str(os.waitstatus_to_exitcode(ended[1])).encode())
    os._exit(0)


def serve(address, modules):
    """Returns only in a forked process, with the request that it is to run."""
    for name in PRELOADED + modules:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with open_socket() as listener:
        listener.bind(address)
        listener.listen(64)
        print("ready", flush=True)
        while True:
            client = listener.accept()[0]
            if os.fork() == 0:
                break
            client.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    request, streams, _, _ = socket.recv_fds(client, MAX_REQUEST, 3)
    if process := os.fork():
        supervise(client, process)
    client.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    return json.loads(request)


def execute_file(path, name):
    sys.modules[name] = module = types.ModuleType(name)
    module.__file__ = path
    with open(path, "rb") as source:
        exec(compile(source.read(), path, "exec"), vars(module))


def become(request):
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv = request["arguments"]
    script = os.path.abspath(sys.argv[0])
    search_path = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    sys.path[:1] = [os.path.dirname(script), *search_path]
    hooks = (os.path.join(folder, "sitecustomize.py") for folder in search_path)
    if hook := next(filter(os.path.exists, hooks), None):
        execute_file(hook, "sitecustomize")
    execute_file(script, "__main__")


if __name__ == "__main__":
    THIS = sys.modules["__main__"]  # Outlives its place in sys.modules.
    if sys.argv[1] == "--serve":
        become(serve(sys.argv[2], sys.argv[3:]))
    else:
        ask(sys.argv[1], sys.argv[2:])
