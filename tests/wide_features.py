"""The features of ``wide_programs``. Each has a name in brackets, then rows, which a blank margin continues.

define  Code for the module          start  Code for the top of f          total  A term of the result
do      A statement, which may run at any time and any number of times     test   A condition, with no effect

$s  A number in (0, 1)       $x  One that tends to depend on x     $k  One that does not       $t  A threshold
$i  An integer from 0        $j  An index into four items          $v  A new array of four     $c  A condition
$N  A number of iterations        $key  "p", "q" or "r"                 $body  Another statement    <<a | b>>  Either

What a statement computes goes to the sum ``s``, or to state that a total reads. The names ``t``, ``u`` and ``e`` are
scratch, which a $body may overwrite. Any other name belongs to one feature. State grows linearly at most.
"""

LIBRARIES = """
[out]
define TURN = np.array([[0.8, 0.6, 0, 0], [-0.6, 0.8, 0, 0], [0, 0, 0.6, 0.8], [0, 0, -0.8, 0.6]])
start  buf = <<np.array([0.9, 0.1, 0.4, 0.6]) | np.ones(4) | $v>>
do     np.<<dot | matmul>>(TURN, buf.copy(), <<buf | out=buf>>); s += $x * buf[$j]
do     np.<<add | subtract | multiply>>(buf, $v, <<buf | out=buf | out=(buf,)>>); s += $x * buf[0]
do     np.<<cumsum | cumprod>>($v, <<0, None, buf | out=buf>>); s += buf[$j]
do     np.clip(buf + $s, 0.2137, 1.2137, <<buf | out=buf>>)
do     np.take(buf.copy(), [1, 2, 3, 0], <<None, buf | out=buf>>); s += $x * buf[1]
do     np.cos(buf, out=buf, where=$v > $t)
do     np.outer(x[:2], $v[2:]).<<sum | mean>>(<<0, None, buf[:2] | axis=1, out=buf[2:]>>)
total  weigh(buf)

[methods in place]
start  arr = <<np.array([0.7, 0.2, 0.9, 0.4]) | $v>>; tail = arr[1:]
do     <<arr | tail | arr[::-1]>>.sort(); s += $x * arr[0]; arr[0] = $s
do     <<arr | tail>>.fill($s)
do     arr.put([$j], $s); s += tail[0]
do     arr.flat[$j] = $s
do     <<arr.__iadd__ | tail.__imul__>>($s); s += $x * arr[2]
do     t = <<arr.reshape(2, 2) | arr.view() | np.asarray(arr) | arr.ravel() | arr.flatten() | arr.astype(float)>>
       t *= $s; t += 0.1
test   arr[$j] > $t
total  weigh(arr) + tail[0]

[functions that write]
start  dest = <<np.linspace(0.2, 0.8, 4) | $v>>
do     np.copyto(dest, <<$v | $s | $v, where=x > $t>>); s += dest[$j]
do     np.put(dest, [0, 2], [$s, dest[1]]); s += $x * dest[2]
do     np.place(dest, <<x | dest>> > $t, [$s, $s]); s += dest[$j]
do     np.putmask(dest, <<x | dest>> < $t, $v); s += dest[$j]
do     np.<<add | multiply | maximum>>.at(dest, [1, 1, $j], $s); s += $x * dest[1]
do     np.fill_diagonal(dest.reshape(2, 2), $s)
do     np.put_along_axis(dest, np.array([3, 1]), $s, 0)
total  weigh(dest)

[callbacks]
start  coef = np.full(4, 0.5)
do     coef[$j] = $x; s += np.apply_along_axis(lambda e: e @ coef[:2] + coef[3], <<0 | 1>>, np.eye(2) + $s)[1]
do     coef[:] = $v; t = np.linspace(0, 1, 4)
       s += weigh(np.piecewise(t, [t < $t], [lambda e: coef[0] * e, lambda e: coef[1] + e]))
do     t = $v; s += weigh(np.piecewise(t, [t < $t], [lambda e: <<e * e | e - e.sum() | e * len(e)>>, 0.5]))
do     s += np.vectorize(lambda e: 5.137 * e + coef[0]<< | , otypes=[int] | , otypes=[float]>>)($v) @ x
do     coef[1] = $x; s += np.fromfunction(lambda e: e * coef[1], (3,)).sum()
total  weigh(coef)

[polynomials]
start  poly = np.poly1d([0.5, 0.2, 0.1]); series = np.polynomial.Polynomial([0.3, 0.4])
do     poly.coeffs[$i % 3] = $s; s += poly($s)
do     s += <<poly | poly.deriv() | poly.integ() | np.poly1d($v) | (poly * poly)>>($s)
do     series.coef[$i % 2] = $s; s += series($s)
do     s += np.polyval($v, $s) + np.polyfit([0, 1, 2, 3], $v, 1)[0]
total  poly(0.7) + series(0.6)

[array iterators]
start  grid = np.full((2, 2), 0.5)
do     for e in np.nditer(grid, op_flags=["readwrite"]):
           e[...] = 0.5 * e + $s
do     grid[0, 1] = $x; s += weigh(<<np.nditer(grid) | np.nditer(grid.T) | grid.flat | grid.T.ravel("K")>>)
do     for t, e in np.ndenumerate(grid):
           grid[t] = 0.5 * e + t[0] * $s
do     t = <<grid.flat | iter(grid.ravel())>>; grid[0, 0] = $s; s += next(t)
total  weigh(grid.ravel())

[scipy functions]
start  signal = np.linspace(0.1, 0.7, 4)
do     signal[$j] = $s; s += scipy.special.<<logsumexp(signal) | expit(signal)[1] | softmax(signal)[0]>>
do     scipy.special.<<erf | expit>>(signal + $s, <<signal | out=signal>>); s += $x * signal[0]
do     signal[:] = scipy.linalg.solve(2 * np.eye(4) + 0.1, signal + $v); s += $x * signal[1]
do     scipy.ndimage.uniform_filter1d(signal + $k, 3, <<-1, signal | output=signal>>); s += $x * signal[2]
do     signal[0] = $x; s += scipy.integrate.<<trapezoid | simpson>>(signal)
total  weigh(signal)

[scipy objects]
start  spline = scipy.interpolate.BSpline([0, 0, 1, 1.0], np.array([0.2, 0.6]), 1)
       sparse = scipy.sparse.csr_array(np.eye(4))
do     spline.c[$i % 2] = $s; s += $x * spline($k)
do     spline.c *= 0.9; s += spline($s)
do     sparse.data[$j] = $s; s += weigh(sparse @ $v)
do     s += scipy.interpolate.<<CubicSpline | interp1d>>([0, 0.3, 0.6, 1], $v)($s)
total  spline(0.25) + sparse.sum()

[scipy samplers]
start  engine = scipy.stats.qmc.Halton(4, scramble=False); stream = np.random.default_rng(3)
do     s += engine.random(1)[0] @ $v
do     engine.<<fast_forward(1) | reset()>>
do     s += $x * scipy.stats.norm.rvs($s, random_state=stream)
total  engine.random(1)[0, 1] + stream.random()

[numpy draws]
start  rng = np.random.<<default_rng | default_rng | RandomState>>(7); rate = np.linspace(1, 2, 4)
do     rate[$j] = 1 + $s; s += rng.<<normal(rate, 0.1) | uniform(0, rate) | exponential(rate)>> @ x
do     rate += 0.05; s += rng.<<poisson(rate) | normal(rate) | binomial(5, 1 / (1 + rate))>> @ x
do     rng.shuffle(rate); s += rate @ x
do     s += $x * rng.<<random() | choice(rate) | permutation(4)[0] | normal($s)>>
do     s += np.random.default_rng(<<5 | $i>>).normal($v, 0.1)[$j]
total  rng.random() + weigh(rate)

[python draws]
start  dice = random.Random(4); deck = [0.1, 0.5, 2, 0.9]
do     s += $x * dice.<<choice([1, 2.5]) | choice(deck) | randint(0, 3) | random() | sample(deck, 2)[1]>>
do     s += dice.<<gauss | uniform>>($s, 1.5)
do     dice.shuffle(deck); s += $x * deck[0]
do     t = dice.getstate(); s += $x * dice.random(); dice.setstate(t)
total  dice.random() + weigh(deck)

[operator and functools]
define class Clock:
           now = 0.0
           def tick(self, by=0.1):
               self.now += by
               return self.now
start  clock, slots = Clock(), np.zeros(4)
do     s += $x * <<operator.methodcaller("tick") | functools.partial(Clock.tick, by=$s)>>(clock)
do     operator.<<setitem(slots, $j, $s) | iadd(slots, $v)>>; s += operator.itemgetter(1)(slots)
do     s += functools.reduce(<<operator.mul | max | lambda t, e: 0.5 * t + clock.tick(e)>>, $v)
do     s += weigh(map(clock.tick, [$s, 0.1])) * operator.attrgetter("now")(clock) / 100
do     t = functools.cache(clock.tick); s += $x * (t(0.1) + t(0.2) + t(0.1))
do     functools.partial(np.add, slots, out=slots)($s)
total  clock.now + weigh(slots)

[itertools]
start  wheel, ticket = itertools.cycle([0.2, 1, $s]), itertools.count(<<1 | 0.0, 0.1>>)
do     s += $x * next(<<wheel | ticket>>)
do     s += weigh(itertools.<<accumulate($v) | islice(wheel, 2) | chain($v, [$s]) | compress(x, $v > $t)>>)
do     s += weigh(itertools.<<takewhile | dropwhile | filterfalse>>(lambda e: e < $t, $v))
do     s += weigh(t * e for t, e in itertools.<<pairwise($v) | combinations($v, 2) | product(x[:2], [1, $s])>>)
do     s += weigh(len(list(e)) for _, e in itertools.groupby($v, lambda e: bool(e > $t)))
total  next(wheel) + next(ticket)

[heapq and bisect]
start  heap, ranks = [0.4, 0.6], [0.2, 0.8]
do     heapq.heappush(heap, $s); s += heap[0]
do     s += $k * heapq.<<heappushpop | heapreplace>>(heap, $s)
do     if len(heap) > 1:
           s += $x * heapq.heappop(heap)
do     bisect.insort(ranks, $s); s += ranks.pop(<<0 | 1 | -1>>) * $k
do     s += $x * bisect.<<bisect(ranks, $t) | bisect_left([0.3137, 0.6137], $x)>>
do     s += weigh(heapq.<<nsmallest | nlargest>>(2, [$s, $s, heap[0]]))
test   heap[0] < $t
total  weigh(sorted(heap)) + weigh(ranks)

[statistics and math]
start  sample = [0.1, 1.9, $s]
do     sample[2] = $s; s += statistics.<<fmean | mean | median | pvariance | stdev | geometric_mean>>(sample)
do     s += math.<<fsum(sample) | prod(sample) | hypot(*sample) | dist(sample, x[:3]) | fsum([1e16, $x, -1e16])>>
do     s += $x * <<round(0.05 * $i, 1) | round(1.0137 * $x, 1) | int(3.137 * $x) | divmod($x, 0.2137)[1]>>
total  weigh(sample)

[copy]
define class Cell:
           <<pass | __slots__ = ("u", "parts")>>
start  cell = Cell(); cell.u = np.full(4, 0.5); cell.parts = [cell.u, 0.3]; saved = copy.deepcopy(cell)
do     cell.u[$j] = $s; saved = copy.<<copy | deepcopy>>(cell)
do     cell.u[$j] += $s; s += saved.parts[0][1]
do     cell.parts[1] = $x; t = copy.<<copy | deepcopy>>(cell.parts); t[0][2] = $s; s += t[1] + t[0][0]
do     cell, saved = saved, cell
total  weigh(cell.u) + 2 * weigh(saved.parts[0]) + saved.parts[1] + 3 * cell.parts[1]

[collections]
define Pair = collections.namedtuple("Pair", "left right")
start  ring, pair = collections.deque([0.3, 0.6], maxlen=3), Pair(0.1, 0.2)
       layers = collections.ChainMap({}, {"p": 0.5})
do     ring.<<append($s) | appendleft($s) | rotate(1) | reverse() | extend([$s, 0.2])>>; s += $x * ring[0]
do     pair = <<pair._replace(left=$s) | Pair(pair.right, $s) | Pair._make($v[:2])>>; s += pair.left
do     s += layers.get($key, 2.0); layers[$key] = $s
test   len(ring) == 3
total  weigh(ring) + weigh(pair) + weigh(layers.values())
"""

LANGUAGE = """
[dataclasses]
define @dataclasses.dataclass<< | (eq=False) | (slots=True) | (order=True)>>
       class Body:
           mass: float
           trail: list = dataclasses.field(default_factory=list)
           halved: dataclasses.InitVar[bool] = False
           def __post_init__(self, halved):
               if halved and isinstance(self.mass, float):
                   self.mass *= 0.5
start  body = twin = Body(2.0)
do     body.mass = 0.5 * body.mass + $s; s += twin.mass
do     body = <<Body($s, halved=True) | dataclasses.replace(body, mass=$s, halved=False) | twin>>
do     twin.trail.append($s)
do     s += dataclasses.<<astuple(body)[0] | asdict(body)["mass"]>>
test   <<body is twin | body.trail | body == Body(2.0)>>
total  body.mass + 2 * twin.mass + weigh(body.trail) + len(twin.trail)

[objects as keys]
define @dataclasses.dataclass(<<eq=False | frozen=True | frozen=True, slots=True>>)
       class Node:
           r: float
start  nodes = [Node(0.1 * (e % 9)) for e in range($N)]; load = {nodes[1]: 5.0}; node = nodes[0]
do     node = <<nodes[1] | nodes[$i % 2] | Node(0.1)>>; s += $x * load.get(node, 0.5)
do     load[node] = $s
do     s += sum(e.r * $x * <<load.get(e, 0.1) | (e in load) | (e is node) | (id(e) == id(node))>> for e in nodes[:$N])
test   node <<in load | is nodes[1] | in nodes[1:3]>>
total  weigh(load.values()) + node.r

[properties and descriptors]
define class First:
           def __get__(self, state, cls=None):
               return state.y[0]
           def __set__(self, state, value):
               state.y[0], state.writes = value, state.writes + 1
define class State:
           first, writes = First(), 0
           second = property(lambda self: 2 * self.y[1], lambda self, value: self.y.put(1, value))
           @functools.cached_property
           def once(self):
               return self.y.sum()
start  state = State(); state.y = np.full(4, 0.4)
do     state.<<first | second>> = $s
do     state.y[:] = $v; s += $k * state.<<first | second | once>>
do     <<setattr(state, "extra", $s) | vars(state).update(extra=$s) | vars(state).pop("extra", None)>>
test   hasattr(state, "extra")
total  state.first + state.second + state.once + 0.1 * state.writes + getattr(state, "extra", 2.0)

[subclasses]
define class Config(dict):
           __getattr__, __setattr__ = dict.get, dict.__setitem__
           def __missing__(self, key):
               return 0.25
define class Log(list):
           def append(self, item):
               super().append(2 * item)
start  config, log = Config(gain=1.0), Log([0.5])
do     config.gain = <<$s | 0.5 * config.gain + $k>>; s += $x * config["gain"]
do     config[$key] += $s
do     log.<<append($s) | extend([$s]) | reverse()>>; s += $x * log[-1]
test   <<config.p is None | len(log) % 2>>
total  weigh(config.values()) + weigh(log)

[special methods]
define class Field:
           def __init__(self, values):
               self.data = filled(values)
           def __array__(self, dtype=None, copy=None):
               return self.data.copy() if copy else self.data
           def __call__(self, by):
               self.data[0] += by
               return self.data[0]
           def __iter__(self):
               <<yield from self.data | return iter(self.data)>>
           def __bool__(self):
               return bool(self.data[1] > $t)
start  field = Field(<<0.5 | x>>)
do     field.data[$j] = $s; s += <<np.sum(x * field) | np.dot(field, x) | np.asarray(field)[1] | np.mean(field)>>
do     s += $x * field($s)
do     s += <<weigh(field) | max(field) | [*field][1] | np.sum(Field($v) * x)>>
do     field = Field($v)
test   <<field | not field>>
total  weigh(field.data)

[dicts]
start  table = <<{} | {} | {"q": 0.5} | collections.OrderedDict()>>
do     table[$key] = $s
do     table[$key], table[$key] = $s, $s
do     s += $x * table.<<pop | get | setdefault>>($key, $s)
do     s += <<len(table) * $x | weigh(table.values()) | next(iter(table.values()), 2.0)>>
do     table.<<update(r=$s, p=$s) | clear()>>
do     if table:
           s += table.popitem()[1]
do     table = {t: 0.5 * e + 0.1 for t, e in table.items()<< |  if e > $t>>}
test   <<table | not table | $key in table | len(table) > 1>>
total  weigh(table.values()) + weigh(ord(e) - 111 for e in table)

[defaultdict and Counter]
start  sums, counts = collections.defaultdict(float), collections.Counter()
       ids = collections.defaultdict(itertools.count().__next__)
do     sums[$key] += $s
do     s += $x * <<sums[$key] | ids[$i % 7] | ids[$key] | counts[$key] | len(sums)>>
do     counts<<[$key] += 1 | .update("pq") | .subtract("q") | [int(3.137 * $x)] += 1>>
test   <<sums | $key in sums | counts["p"] > 1>>
total  weigh(sums.values()) + len(ids) + weigh(e for _, e in counts.most_common())

[sets]
start  seen = <<set() | {1}>>
do     seen.<<add | add | discard>>(<<$j | int(3.137 * $x)>>); s += $x * len(seen)
do     seen <<^= | |= | -=>> {1, $i % 3}
do     s += $x * len({e for e in range(4) if x[e] > $t} - seen)
test   <<seen | not seen | $j in seen | seen <= {1}>>
total  weigh(sorted(seen)) + len(seen)

[iterators]
start  items = <<iter | reversed>>(<<[0.01 * e for e in range(150)] | np.linspace(0, 1, 150) * $x | list($v)>>)
do     s += $x * next(items, 0.3)
do     for item in items:
           s += $x * item
           if <<$c | item > $t>>:
               break
do     for _, item in zip(range(<<2 | $N>>), items):
           s += $x * item
do     for item, _ in zip(items, range(2)):
           s += item
           $body
do     s += <<any(e > $t for e in items) * $x | next((e for e in items if e > $t), 2.0)>>
total  next(items, 2.0)

[generators]
define def smoother(level):
           while True:
               given = yield level
               level = 0.5 * level + (0.1 if given is None else given)
define def above(values, level):
           for value in values:
               if value > level:
                   yield value
           yield from (0.5, 0.25)
start  smooth = smoother($s); next(smooth); high = above(x, $t)
do     s += $x * <<smooth.send($s) | next(smooth) | next(high, 0.1)>>
do     for found in above($v, $t):
           s += found * $k
           $body
do     u = $v; t = (e * u[0] for e in u); s += next(t); u[<<0 | 1>>] = $s; s += weigh(t)
do     high.close()
total  next(smooth) + weigh(high)

[lists that change in a loop]
start  stack = [0.2, 0.7]
do     todo = [0]
       for e in todo:
           s += $x / (1 + e)
           if e < <<$N // 2 | 3.137 * x[0]>>:
               <<todo += [2 * e + 1, 2 * e + 2] | todo.append(e + 1)>>
do     u = [0.1 * (e % 9) for e in range($N)]
       for e in u:
           s += e * $x
           if <<e > $t | $c>>:
               <<u.pop() | u.remove(e) | del u[0] | u[-1] = 0.15>>
do     stack.<<append($s) | insert(0, $s) | extend([$s, 0.5])>>
do     while stack and stack[-1] < $t:
           s += $x * stack.pop()
do     *_, (t, e) = [(0.1, 0.2), filled($v)[:2]]; stack[:1] = [t * e]
test   <<stack | len(stack) > 2>>
total  weigh(stack)

[closures]
start  level, calls, later = 0.5, 0, lambda: 0.25
       def bump(by):
           nonlocal level, calls
           calls += 1
           if by > $t:
               level = 0.5 * level + by
           return level
do     s += $k * bump($s)
do     level = $s; s += later()
do     later = <<lambda: level | lambda e=level: 2 * e | functools.partial(bump, $s)>>
do     s += weigh(<<map(bump, $v) | sorted([0.9, 0.1], key=lambda e: e + 0 * bump(e)) | [bump(e) for e in $v]>>)
test   <<level > $t | calls % 2>>
total  level + 0.1 * calls + later()

[recursion]
define def halve(value, depth=0):
           return value + depth if value < 0.2137 else 0.9 * halve(0.6 * value, depth + 1)
define def split(low, high, at, leaves):
           if high - low < 0.3 or not low < at < high:
               leaves.append(at * high)
               return 1
           return split(low, (low + high) / 2, at, leaves) + split((low + high) / 2, high, at, leaves)
define def power(base, count):
           return base * power(base, count - 1) if count else 1.0
do     s += halve($x)
do     u = []; s += split(0, 1.0137, $x, u) + weigh(u)
do     s += power($s, <<$i % 4 | int(3.137 * $x)>>)

[raise]
define class Rejected(Exception):
           pass
define def checked(value, level):
           if value > level:
               raise Rejected(value)
           return value * value
do     try:
           s += 0.1
           s += checked($x, $t)
           $body
       except <<Rejected | Exception | (KeyError, Rejected)>> as error:
           s -= error.args[0]
       <<else | finally>>:
           s += $s
do     try:
           $body
       finally:
           s += $s
do     with contextlib.suppress(Rejected):
           s += checked($x, $t)
           $body

[errors of Python]
do     try:
           s += <<float($s) / int($x > $t) | 1 / float(np.floor($x + $t)) | 3 % ($i % 3) | 0.0 ** -($i % 2)>>
       except <<ZeroDivisionError | ArithmeticError>>:
           s += 7 * $x
do     try:
           s += <<{"p": $s}[$key] | {0: $s, 2: 0.5}[int(3.137 * $x)] | [$s, 0.5][int(4.137 * $x)] | $v[$i % 7]>>
           $body
       except LookupError:
           s -= $x
do     try:
           t = math.<<sqrt($x - $t) | log($x - $t) | acos($x + $t) | exp(1000 * ($x > $t))>>
       except (ValueError, OverflowError):
           s += 3 * $x
       else:
           s += math.exp(-t * t)
do     try:
           s += {}.setdefault(<<tuple(x) | float($x)>>, $x)
       except Exception:
           s += 10

[errors of NumPy]
do     try:
           s += np.linalg.<<cholesky([[$x, 1], [1, 1 / $t]])[1, 0] | inv(np.diag([$s + 1, $x > $t]))[0, 0]>>
       except np.linalg.LinAlgError:
           s += 5 * $x
do     try:
           with np.errstate(all="raise"):
               s += <<np.sqrt($x - $t) | 1 / np.exp(2000.0 * ($x > $t)) | np.divide($s, np.floor($x + $t))>>
           $body
       except FloatingPointError:
           s -= 2 * $x

[context managers]
define @contextlib.contextmanager
       def scaled(knob, by):
           before, knob[0] = knob[0], by
           try:
               yield before
           finally:
               knob[0] = 0.5 * before + 0.1
define class Forgive:
           def __init__(self, knob):
               self.knob = knob
           def __enter__(self):
               self.knob[1] += 0.1
           def __exit__(self, kind, error, trace):
               self.knob[1] += 0.2 if kind else 0.3
               return kind is ValueError
start  knob = <<[1.0, 0.0] | np.ones(2)>>
do     with scaled(knob, $s) as before:
           $body
           s += before * knob[0]
do     with Forgive(knob):
           if $c:
               raise ValueError
           $body
do     with contextlib.ExitStack() as exits:
           exits.callback(knob.__setitem__, 0, $s); s += knob[0]
do     s += scaled(knob, $s)(lambda: filled($v) @ x * knob[0])()
total  weigh(knob)

[identity]
start  parts = [x * 0.5, np.ones(4), np.ones(4)]; chosen = parts[1]
do     chosen = <<parts[$i % 3] | parts[0] if $c else parts[2] | chosen.copy()>>
do     s += weigh(e[0] for e in parts if <<e is chosen | e is not chosen | id(e) != id(chosen)>>)
do     u = [x * e for e in range($N)]; t = u[1]; s += 0.01 * sum(e[1] for e in u if e is not t)
do     chosen[$j] = $s
do     u = [[0.5], [0.5]]; t = u[0] if $c else u[1]; u[0][0] = 2 + $s; s += t[0] + (t is u[1]) + (t in u[:1])
test   chosen <<is | is not>> parts[$i % 3]
total  weigh(chosen) + weigh(e.sum() for e in parts)

[types after joins]
start  mixed = <<None | 0 | False | 0.5>>
do     mixed = <<None | 1 | True | False | 2.5 | $x | $i | float($x) | $x > $t | np.float32(0.5)>>
do     mixed = <<1 | True | None | 0.0>> if $c else <<1.0 | 0 | $x | False>>
do     s += $x * <<isinstance(mixed, (int, type(None))) | (type(mixed) is float) | len(type(mixed).__name__)>>
do     s += 2.0 if mixed is None else float(mixed + mixed)
test   <<mixed is None | mixed is False | mixed is True | mixed | isinstance(mixed, int) | type(mixed) is bool>>
total  (3.0 if mixed is None else float(mixed)) + isinstance(mixed, float) + 2 * isinstance(mixed, bool)

[sentinels]
define MISSING = <<object() | False | None | NotImplemented | ... | "none" | ()>>
define def hit(gap):
           return MISSING if gap < 0 else np.sqrt(gap + 0.1)
start  last = MISSING
do     last = hit($x - $t)
do     t = hit($x - $t); s += 3 * $s if t is MISSING else t
do     s += weigh(e for e in [hit($x - $t), last] if e is not MISSING)
test   last <<is | is not>> MISSING
total  (2.0 if last is MISSING else last)

[wide integers]
start  code, mark, stamps = 12345, 0.0, np.array([2**60 + 7, 2**60])
do     code = (code * <<6364136223846793005 | 1103515245>> + $i) % 2**<<31 | 64 | 80>>; s += $x * (code % 7)
do     code = <<2**53 + 1 | 2**63 + $i | 2**70 + 3 | code + int(3.137 * $x)>>
do     mark = stamps[$i % 2]
do     s += $x * <<(int(mark) % 5) | (3 ** ($i % 50) % 11) | (2 ** (60 + $i % 9) % 13) | code.bit_length()>>
test   code % 3 == 1
total  code % 11 + int(mark) % 9

[functions without source]
define exec('''
       def shim(function, *args): return function(*args)
       def poke(array, at, value): array[at] = value
       def peek(array): return array[0] + 2 * array[-1]
       def kind(value): return 2.0 if <<isinstance(value, float) | np.isscalar(value)>> else 3.0
       def fold(value): return value if value < $t else 1 - value
       def count(tally): tally[0] += 1; return tally[0]
       ''')
start  hidden, tally = np.full(4, 0.5), [0]
do     s += shim(lambda e: filled(e) @ x, $v)
do     poke(hidden, $j, $s); s += $x * hidden[0]
do     hidden[0] = $s; s += peek(hidden)
do     s += $x * <<kind($s) | fold($s) | count(tally)>>
total  weigh(hidden) + tally[0]
"""
