"""The rewrite rules of the search. Each right side has a real value wherever its left side has one."""

from alkajit.egraph.identities import identities

# These make nothing larger, so they can always run.
SIMPLIFYING = identities(
    ("-(-a)", "a"),
    ("a + 0", "a"),
    ("a - a", "0"),
    ("(a + b) - a", "b"),
    ("(b - a) + a", "b"),
    ("a - (a + b)", "-b"),
    ("(a + b) - (a + c)", "b - c"),
    ("(a + j) + k", "a + (j + k)", "j constant, k constant"),
    ("k - (a + j)", "(k - j) - a", "j constant, k constant"),
    ("a + a", "2*a"),
    ("a*0", "0"),
    ("a*1", "a"),
    ("a*-1", "-a"),
    ("-a*-b", "a*b"),
    ("(a*j)*k", "a*(j*k)", "j constant, k constant"),
    ("a/k", "a*(1/k)", "k constant, k != 0"),
    ("0/a", "0", "a != 0"),
    ("a/a", "1", "a != 0"),
    ("a*b/a", "b", "a != 0"),
    ("a*(b/a)", "b", "a != 0"),
    ("a/(a*b)", "1/b", "a != 0"),
    ("a*b/(a*c)", "b/c", "a != 0"),
    ("a*(1/b)", "a/b"),
    ("abs(a)", "a", "a >= 0"),
    ("abs(a)", "-a", "a <= 0"),
    ("sqrt(a*a)", "abs(a)"),
    ("sqrt(a)*sqrt(a)", "a", "a >= 0"),
    ("log(exp(a))", "a"),
    ("exp(log(a))", "a", "a > 0"),
    ("exp(a) - 1", "expm1(a)"),
    ("1 - exp(a)", "-expm1(a)"),
    ("log(1 + a)", "log1p(a)"),
    ("sqrt(a*a + b*b)", "hypot(a, b)"),
    ("hypot(a, 0)", "abs(a)"),
    ("hypot(-a, b)", "hypot(a, b)"),
    ("hypot(a, -b)", "hypot(a, b)"),
    ("sin(a)/cos(a)", "tan(a)"),
    ("sinh(a)/cosh(a)", "tanh(a)"),
    ("sin(a)^2 + cos(a)^2", "1"),
    ("cosh(a)^2 - sinh(a)^2", "1"),
    ("sin(a)*sin(b) + cos(a)*cos(b)", "cos(a - b)"),
    ("cos(a)*cos(b) - sin(a)*sin(b)", "cos(a + b)"),
    ("sin(a)*cos(b) - cos(a)*sin(b)", "sin(a - b)"),
    ("sin(a)*cos(b) + cos(a)*sin(b)", "sin(a + b)"),
    ("cosh(a) + sinh(a)", "exp(a)"),
    ("cosh(a) - sinh(a)", "exp(-a)"),
    ("log(a + hypot(a, 1))", "asinh(a)"),
    ("log(hypot(a, 1) - a)", "-asinh(a)"),
    ("log(a + sqrt(a*a - 1))", "acosh(a)"),
    ("log((1 + a)/(1 - a))", "2*atanh(a)"),
    *((f"{odd}(-a)", f"-{odd}(a)") for odd in ("sin", "tan", "sinh", "tanh", "atan", "erf")),
    *((f"{even}(-a)", f"{even}(a)") for even in ("cos", "cosh", "abs")),
)

# Associativity and distributivity bring together the terms that other rules need, but blow up the e-graph.
REGROUPING = identities(
    ("a + (b + c)", "(a + b) + c"),
    ("a*(b*c)", "(a*b)*c"),
    ("a - b", "-(b - a)"),
    ("-(a + b)", "-a - b"),
    ("-a - b", "-(a + b)"),
    ("-a*b", "-(a*b)"),
    ("-(a*b)", "-a*b"),
    ("a*k", "-(a*-k)", "k constant, k < 0"),
    ("-a/b", "-(a/b)"),
    ("a/-b", "-(a/b)"),
    ("-(a/b)", "-a/b"),
    ("a*(b + c)", "a*b + a*c"),
    ("a*b + a*c", "a*(b + c)"),
    ("a*b - a*c", "a*(b - c)"),
    ("a*b + a", "a*(b + 1)"),
    ("a*b - a", "a*(b - 1)"),
    ("a*j + k", "j*(a + k/j)", "j constant, j != 0, k constant"),
    ("a*(b/c)", "a*b/c"),
    ("a*b/c", "a*(b/c)"),
    ("a/b/c", "a/(b*c)"),
    ("a/(b*c)", "a/b/c"),
    ("a/(b/c)", "a*c/b", "c != 0"),
    ("(a + b)/c", "a/c + b/c"),
    ("a/c + b/c", "(a + b)/c"),
    ("a/b + c", "(a + c*b)/b"),
    ("a/b - c/d", "(a*d - c*b)/(b*d)"),
)

# Where the domain does not prove their guards, these are also tried behind a condition.
_WORTH_A_CONDITION = identities(
    ("sqrt(a) - b", "(a - b*b)/(sqrt(a) + b)", "b > 0"),
    ("sqrt(a) + b", "(a - b*b)/(sqrt(a) - b)", "b < 0"),
    ("a^c - 1", "expm1(c*log(a))", "a > 0"),
    ("a^c - b^c", "b^c*expm1(c*log1p((a - b)/b))", "a > 0, b > 0"),
    ("log(a) - log(b)", "log1p((a - b)/b)", "b > 0"),
)

_ROOTS_AND_POWERS = identities(
    ("a*a - b*b", "(a - b)*(a + b)"),
    ("a*a + k", "(a - sqrt(-k))*(a + sqrt(-k))", "k constant, k < 0"),
    ("a*a + b*b", "(a - b)^2 + 2*(a*b)"),
    ("sqrt(a) - b", "(a - b*b)/(sqrt(a) + b)", "a > 0, b >= 0"),
    ("sqrt(a) - sqrt(b)", "(a - b)/(sqrt(a) + sqrt(b))", "a > 0"),
    ("c*sqrt(a) - b", "(c*c*a - b*b)/(c*sqrt(a) + b)", "b > 0, c >= 0"),
    ("c*sqrt(a) + b", "(c*c*a - b*b)/(c*sqrt(a) - b)", "b < 0, c >= 0"),
    ("hypot(a, b)", "sqrt(a*a + b*b)"),
    ("sqrt(a*a + b)", "hypot(a, sqrt(b))", "b >= 0"),
    ("sqrt(a*a + b)", "abs(a)*sqrt(1 + b/a/a)", "a != 0"),
    ("sqrt(a*b)", "sqrt(a)*sqrt(b)", "a >= 0, b >= 0"),
    ("sqrt(a/b)", "sqrt(a)/sqrt(b)", "a >= 0, b > 0"),
    ("sqrt(a)/sqrt(b)", "sqrt(a/b)", "b > 0"),
    ("a/(a + b)", "1/(1 + b/a)", "a != 0"),
    ("a^b", "exp(b*log(a))", "a > 0"),
    ("a^c/b^c", "(a/b)^c", "a > 0, b > 0"),
    ("a^c - b", "b*expm1(c*log(a/b^(1/c)))", "a > 0, b > 0, c constant, c != 0"),
    ("a^c + k", "-k*expm1(c*log(a/(-k)^(1/c)))", "a > 0, k constant, k < 0, c constant, c != 0"),
)

_EXPONENTIALS = identities(
    ("exp(a)", "expm1(a) + 1"),
    ("expm1(a)", "exp(a) - 1"),
    ("exp2(a)", "2^a"),
    ("exp(a + b)", "exp(a)*exp(b)"),
    ("exp(a)*exp(b)", "exp(a + b)"),
    ("a/exp(b)", "a*exp(-b)"),
    ("exp(a) - exp(b)", "exp(b)*expm1(a - b)"),
    ("exp(a) + k", "-k*expm1(a - log(-k))", "k constant, k < 0"),
    ("exp(a) - exp(b)", "2*exp(0.5*(a + b))*sinh(0.5*(a - b))"),
    ("exp(a) + exp(b)", "2*exp(0.5*(a + b))*cosh(0.5*(a - b))"),
    ("b/expm1(a)", "-b*exp(-a)/expm1(-a)"),
    ("c/(exp(a) + b)", "c*exp(-a)/(1 + b*exp(-a))"),
    ("expm1(a)/(exp(a) + 1)", "tanh(0.5*a)"),
    ("cosh(a)", "1 + 2*sinh(0.5*a)^2"),
    ("cosh(a) - cosh(b)", "2*sinh(0.5*(a + b))*sinh(0.5*(a - b))"),
    ("sinh(a) - sinh(b)", "2*cosh(0.5*(a + b))*sinh(0.5*(a - b))"),
    ("tanh(a) - tanh(b)", "sinh(a - b)/cosh(a)/cosh(b)"),
    ("b/cosh(a)", "2*b*exp(-a)/(1 + exp(-2*a))"),
    ("b/sinh(a)", "-2*b*exp(-a)/expm1(-2*a)"),
    ("sinh(a)*exp(b)", "-0.5*exp(a + b)*expm1(-2*a)"),
    ("cosh(a)*exp(b)", "0.5*exp(a + b)*(1 + exp(-2*a))"),
    ("cosh(a)/sinh(a)", "1/tanh(a)"),
    ("tanh(a)", "1 - 2/(exp(2*a) + 1)"),
    ("tanh(a) + 1", "2/(exp(-2*a) + 1)"),
    ("1/tanh(a)", "1 + 2/expm1(2*a)"),
    ("tanh(a)^2", "1 - (1/cosh(a))^2"),
    ("erf(a)", "1 - erfc(a)"),
    ("erf(a)", "erfc(-a) - 1"),
    ("erfc(a)", "1 - erf(a)"),
)

_LOGARITHMS = identities(
    ("log(a)", "log1p(a - 1)"),
    ("log1p(a)", "log(1 + a)"),
    ("log2(a)", "log(a)/log(2)"),
    ("log10(a)", "log(a)/log(10)"),
    ("log(a/b)", "log1p((a - b)/b)"),
    ("log(a/b)", "log(a) - log(b)", "b > 0"),
    ("log(a*b)", "log(a) + log(b)", "b > 0"),
    ("log(a) - log(b)", "log(a/b)", "b > 0"),
    ("log(a) + log(b)", "log(a*b)", "b > 0"),
    ("log(a) + k", "log(a*exp(k))", "k constant"),
    ("log(a^b)", "b*log(a)", "a > 0"),
    ("log(sqrt(a))", "0.5*log(a)"),
    ("log(exp(a) + b)", "a + log1p(b*exp(-a))"),
    ("log(exp(a) + exp(b))", "Max(a, b) + log1p(exp(-abs(a - b)))"),
    ("log(exp(a) + b)", "Max(a, log(b)) + log1p(exp(-abs(a - log(b))))", "b > 0"),
    ("log1p(exp(a))", "Max(a, 0) + log1p(exp(-abs(a)))"),
    ("log(cosh(a))", "abs(a) + log1p(0.5*expm1(-2*abs(a)))"),
    ("log(sinh(a))", "a + log(-0.5*expm1(-2*a))"),
    ("acosh(a)", "2*asinh(sqrt(0.5*(a - 1)))"),
    ("asinh(a)", "log(a + hypot(a, 1))"),
    ("acosh(a)", "log(a + sqrt(a*a - 1))"),
    ("atanh(a)", "0.5*log1p(2*a/(1 - a))"),
    ("atanh(a) - atanh(b)", "0.5*log1p(2*(a - b)/((1 - a)*(1 + b)))"),
    ("asinh(a) - asinh(b)", "asinh((a - b)*((a + b)/(a*hypot(b, 1) + b*hypot(a, 1))))", "a > 0, b > 0"),
    ("asinh(a) - asinh(b)", "log1p((a - b)/(b + hypot(b, 1))*(1 + (a + b)/(hypot(a, 1) + hypot(b, 1))))"),
)

_ANGLES = identities(
    ("cos(a)", "1 - 2*sin(0.5*a)^2"),
    ("cos(a) + 1", "2*cos(0.5*a)^2"),
    ("cos(a)^2", "1 - sin(a)^2"),
    ("sin(a)^2 - 1", "-cos(a)^2"),
    ("tan(a)", "sin(a)/cos(a)"),
    ("sin(a) - sin(b)", "2*cos(0.5*(a + b))*sin(0.5*(a - b))"),
    ("sin(a) + sin(b)", "2*sin(0.5*(a + b))*cos(0.5*(a - b))"),
    ("cos(a) - cos(b)", "-2*sin(0.5*(a + b))*sin(0.5*(a - b))"),
    ("cos(a) + cos(b)", "2*cos(0.5*(a + b))*cos(0.5*(a - b))"),
    ("tan(a) - tan(b)", "sin(a - b)/(cos(a)*cos(b))"),
    ("atan(a) - atan(b)", "atan2(a - b, 1 + a*b)"),
    ("atan(a)", "pi/2 - atan2(1, a)"),
    ("atan(a) + pi/2", "atan2(1, -a)"),
    ("atan2(a, b)", "atan(a/b)", "b > 0"),
    ("acos(a)", "2*asin(sqrt(0.5*(1 - a)))"),
    ("acos(a)", "pi/2 - asin(a)"),
    ("acos(a) - pi", "-acos(-a)"),
    ("asin(a)", "pi/2 - acos(a)"),
    ("asin(a) - asin(b)", "2*atan2(a - b, sqrt((1 - a)*(1 + a)) + sqrt((1 - b)*(1 + b)))"),
)

# Series, each with the condition under which its remainder is below rounding.
# erf(a) - erf(b), about the middle of a and b.
_P, _Q = "((a - b)*(a + b))^2", "((a - b)^2)"
_NARROW = (
    f"(a - b)*exp(-0.25*(a + b)^2)*(2/sqrt(pi))*(1 + ({_P} - 2*{_Q})/24"
    f" + ({_P}*({_P} - 12*{_Q}) + 12*{_Q}^2)/1920"
    f" + ({_P}*({_P}*({_P} - 30*{_Q}) + 180*{_Q}^2) - 120*{_Q}^3)/322560)",
    f"{_P} + {_Q} < 1/1024",
)
# exp(a^2)*erfc(a), about infinity.
_FAR = "(" + "".join(f"(1 - {k}/2/a^2*" for k in range(1, 15, 2)) + "1" + ")" * 7 + "/(a*sqrt(pi)))"


def _conditional(left: str, right: str, condition: str) -> tuple[str, str]:
    return left, f"Piecewise(({right}, {condition}), ({left}, True))"


REWRITING = (*_WORTH_A_CONDITION, *_ROOTS_AND_POWERS, *_EXPONENTIALS, *_LOGARITHMS, *_ANGLES)
# Each holds everywhere, as it falls back on its own left side.
CONDITIONAL = identities(
    *(_conditional(rule.left, rule.right, rule.when.replace(",", " &")) for rule in _WORTH_A_CONDITION),
    _conditional("sin(a) - 1", "-cos(a)^2/(1 + sin(a))", "sin(a) > 0"),
    _conditional("sin(a) + 1", "cos(a)^2/(1 - sin(a))", "sin(a) < 0"),
    _conditional("erf(a) - erf(b)", *_NARROW),
    _conditional("erfc(b) - erfc(a)", *_NARROW),
    _conditional("exp(b)*erfc(a)", f"exp(b - a^2)*{_FAR}", "a > 20"),
    _conditional("exp(b)/erfc(a)", f"exp(b + a^2)/{_FAR}", "a > 20"),
    _conditional("log(erfc(a))", f"log({_FAR}) - a^2", "a > 20"),
)
