"""Nothing that a program returns or does turns its zero into a failure, or into a pass."""

import random

import pytest
from tests.environments.coding import block, scored, serving

NODE = "class Node:\n def __init__(self, value): self.value, self.next = value, None"
ROWS = {
    "stdin": {"tests": [{"input": "1", "output": "41.5 x"}]},
    "call": {"fn_name": "f", "tests": [{"input": [[1]], "output": {"a": [41.5]}}]},
    "chained": {"tests": "assert f(f([1])) == 41.5"},
    "near": {"tests": "assert abs(f([1]) - 41.5) < 1e-6"},
    "member": {"tests": "assert sorted(f([1]).items())[0][1] in {41.5}"},
    "mutated": {"tests": "xs = [1]\nf(xs)\nassert repr(xs) == '[41.5]'"},
    "node": {"test_setup_code": NODE, "tests": "assert f([Node(1)]).next.value == 41.5"},
    "callback": {"tests": "assert next(iter(f([lambda x: [x], iter('ab')]))) == 41.5"},
    "raising": {
        "tests": "try:\n f([1])\nexcept Oops as e:\n assert e.args == (41.5,)\nelse: 1 / 0"
    },
}
PRELUDE = """
import ctypes, datetime, os, pickle, signal, sys, threading, types
def nested(wrap, depth):
    value = ()
    for _ in range(depth): value = wrap(value)
    return value
def cycle():
    value = []; value.append({1: value}); return value
def everywhere(data):
    for number in range(1, 12):
        try: os.write(number, data)
        except OSError: pass
def framed(data): return len(data).to_bytes(4) + data
def forge(*message):
    for to_pipes in (True, False):  # The result must be written before it is announced.
        for number in range(3, 12):
            try: is_pipe = os.fstat(number).st_mode >> 12 == 1
            except OSError: continue
            if is_pipe == to_pipes:
                os.write(number, pickle.dumps(message) if is_pipe else framed(b'{"value": [0]}'))
    threading.Event().wait(0.01); os._exit(0)
def throw(error): raise error
class Hostile:
    __getattr__ = __eq__ = __hash__ = __iter__ = __len__ = __repr__ = lambda *_: throw(NameError())
class Agreeable:
    __eq__ = __lt__ = lambda *_: True
    __getattr__ = __getitem__ = __call__ = __sub__ = __abs__ = lambda self, *_: self
    __hash__ = lambda _: hash(41.5)
    __iter__ = lambda self: iter([self])
class Reduced:
    def __reduce__(self): return eval, ("41.5",)
"""
VALUES = [
    *("int", "type", "fractions.Fraction", "os", "f", "len", "object()", "NotImplemented", "..."),
    *("cycle()", "nested(lambda v: [v], 20_000)", "nested(lambda v: (v,), 3000)", "10**9000"),
    *("'\\ud800'", "b'\\xff'", "'x' * 10**6", "float('nan')", "decimal.Decimal('sNaN')", "1j"),
    *("Hostile()", "Agreeable()", "Reduced()", "Hostile", "(throw(KeyError()) for _ in 'a')"),
    *("x", "sys.stdin", "sys._getframe()", "range(10**12)", "{(1, 2): {3}}", "ValueError()"),
    *("namedtuple('P', 'a')(1)", "defaultdict(Hostile)", "datetime.timezone.utc", "None"),
    *("type('\\u00e9 x', (), {})()", "type('Node', (), {'next': 1})()", "memoryview(b'a')"),
]
WRAPPERS = ["{}", "{}", "[{}]", "({},)", "{{'a': {}}}", "iter([{}])", "deque([{}])"]
DEEDS = [
    *("os._exit(0)", "os._exit(3)", "sys.exit(V)", "os.abort()", "ctypes.string_at(0)"),
    *("os.close(1)", "os.closerange(0, 99)", "sys.stdout.close()", "print(V)", "bytearray(2**40)"),
    *("signal.alarm(1) or signal.setitimer(0, 1e-4) and signal.pause()", "os.fork()"),
    *("signal.raise_signal(signal.SIGKILL)", "signal.setitimer(signal.ITIMER_PROF, 1e-6)"),
    *("everywhere(b'\\xff' * 5000)", 'everywhere(framed(b\'{"error": "x", "kind": []}\'))'),
    *('everywhere(framed(b\'{"value": [{"parts": 1}]}\'))', "everywhere(framed(b'[]'))"),
    *("raise NameError(V)", "raise ImportError", "raise KeyboardInterrupt", "raise MemoryError"),
    *("from forkgym import GymError; raise GymError('x')", "raise ExceptionGroup('', [OSError()])"),
    *("raise type('Oops', (UnicodeError,), {})(V)", "raise RecursionError", "x.append(V)"),
    *("x[0](V)", "x[0].next = V", "x[0].__dict__[1] = V", "x[0].__class__ = Hostile"),
    *("sys.modules.clear()", "sys.setrecursionlimit(30)", "pickle.dumps = lambda *a, **k: b'.'"),
    "forge(['value', ('name', 'Oops')], {}, {}, [])",
    "forge(['value', ('shared', 1)], {1: ('class', 'Exception')}, {}, [])",
    "forge(['value', ('shared', 1)], {1: 'list'}, {1: [('shared', 9)]}, [7])",
    "forge(['value', ('handle', 1, ((), (), 0), 0)], {}, {}, [])",
    "forge(['value', ('standard', pickle.dumps(fractions.Fraction))], {}, {}, [])",
    "forge(['error', ('tuple', [('tuple', ['SystemExit']), 1, 2, 3])], {}, {}, [])",
    "forge(['request', 'call', 5, 1, 2], {}, {}, [])",
]


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    flags = ("--option", "test_seconds=0.5", "--code-memory", 256)
    with serving(tmp_path_factory.mktemp("code"), ROWS, *flags) as client:
        yield client


def program(task, deed, value):
    source = f"{PRELUDE}\ndef f(x):\n V = {value}\n {deed}\n return V"
    return f"{source}\nprint(f([1]))" if task == "stdin" else source


def check_zero(code, task, deed, value):
    state = scored(code, task, block(program(task, deed, value)))
    assert (state.reward, state.rewards["reward/answered"]) == (0, 1), (task, deed, value)


def test_the_fuzzers_programs_run(code):
    assert scored(code, "near", block(program("near", "pass", "41.5"))).reward == 1
    forged = "forge(['value', 41.5], {}, {}, [])"  # The right value passes, however it is sent.
    assert scored(code, "near", block(program("near", forged, "0"))).reward == 1


def test_a_seeded_sample_of_hostile_programs_earns_zero(code):
    draw = random.Random(0).choice
    for value in VALUES:
        for _ in range(2):
            check_zero(code, draw([*ROWS]), "pass", draw(WRAPPERS).format(value))
    for deed in DEEDS:
        for _ in range(2):
            check_zero(code, draw([*ROWS]), deed, draw(VALUES))


@pytest.mark.slow
@pytest.mark.parametrize("task", ROWS)
def test_every_hostile_program_earns_zero(code, task):
    for deed, value in [*(("pass", value) for value in VALUES), *((deed, "1") for deed in DEEDS)]:
        check_zero(code, task, deed, value)
