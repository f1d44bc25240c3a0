"""The identities that the search for speed uses.

Both sides of each have the same variables and the same domain, so NaN propagates as before. That excludes
`a - a` and `a/a`. Also left out are those that `sample_points` always refuses, such as log(a) + log(b).
"""

from alkajit.egraph.identities import Identity


def _bidirectional(name: str, left: str, right: str, when: str = "") -> list[Identity]:
    return [Identity(name, left, right, when), Identity(f"{name}, reversed", right, left, when)]


ALGEBRA = (
    Identity("associate a sum", "(a + b) + c", "a + (b + c)"),
    Identity("associate a product", "(a*b)*c", "a*(b*c)"),
    Identity("times one", "a*1", "a"),
    Identity("times minus one", "a*(-1)", "-a"),
    Identity("doubling", "a + a", "2*a"),
    Identity("negate twice", "-(-a)", "a"),
    *_bidirectional("negate a product", "(-a)*b", "-(a*b)"),
    *_bidirectional("negate a quotient", "(-a)/b", "-(a/b)"),
    Identity("negate a divisor", "a/(-b)", "-(a/b)"),
    *_bidirectional("negate a sum", "-a - b", "-(a + b)"),
    Identity("swap a difference", "a - b", "-(b - a)"),
    *_bidirectional("common factor", "a*b + a*c", "a*(b + c)"),
    Identity("common factor alone", "a*b + a", "a*(b + 1)"),
    Identity("common divisor", "a/c + b/c", "(a + b)/c"),
    Identity("square of a sum", "a*a + b*b + 2*(a*b)", "(a + b)*(a + b)"),
    Identity("square of a difference", "a*a + b*b - 2*(a*b)", "(a - b)*(a - b)"),
    *_bidirectional("factor into a quotient", "a*(b/c)", "(a*b)/c"),
    Identity("quotient by a reciprocal", "a/b", "a*(1/b)"),
    *_bidirectional("divide twice", "(a/b)/c", "a/(b*c)"),
    Identity("divide by a quotient", "a/(b/c)", "(a*c)/b", "c != 0"),
)

POWERS = (
    Identity("square of a root", "sqrt(a)*sqrt(a)", "a", "a >= 0"),
    Identity("root of a square", "sqrt(a*a)", "abs(a)"),
    Identity("abs of a nonnegative value", "abs(a)", "a", "a >= 0"),
    *_bidirectional("root over itself", "a/sqrt(a)", "sqrt(a)", "a > 0"),
    *_bidirectional("reciprocal by a root", "(1/sqrt(a))*(1/sqrt(a))", "1/a", "a >= 0"),
    Identity("root of a reciprocal", "sqrt(1/a)", "1/sqrt(a)"),
    *_bidirectional("root of a multiple", "sqrt(k*a)", "sqrt(k)*sqrt(a)", "k constant, k > 0"),
    *(
        Identity(f"{sign}{fourths} fourths", f"a^({sign}{fourths}/4)", form.format(power))
        for fourths in range(1, 10, 2)
        for power in ["a*" * (fourths // 4) + "sqrt(a)*" * (fourths // 2 % 2) + "sqrt(sqrt(a))"]
        for sign, form in (("", "{}"), ("-", "1/({})"))
    ),
    Identity("negative exponent", "a^(-b)", "1/a^b"),
    Identity("doubled exponent", "a^(2*b)", "a^b*a^b", "a >= 0"),
    Identity("exponent plus one", "a^(b + 1)", "a*a^b", "a > 0"),
    Identity("exponent minus one", "a^(b - 1)", "a^b/a", "a > 0"),
)

EXPONENTIALS = (
    *_bidirectional("negative exponential", "exp(-a)", "1/exp(a)"),
    Identity("doubled exponential", "exp(2*a)", "exp(a)*exp(a)"),
    Identity("root of an exponential", "sqrt(exp(a))", "exp(a/2)"),
    Identity("logarithm of a root", "log(sqrt(a))", "log(a)/2"),
    Identity("logarithm of a quotient", "log(a/b)", "-log(b/a)"),
    Identity("logarithm of a reciprocal", "log(1/a)", "-log(a)"),
    Identity("logarithm of a square", "log(a*a)", "2*log(abs(a))"),
    Identity("logarithm of a power", "log(a^b)", "b*log(a)", "a > 0"),
    Identity("decimal logarithm", "log10(a)", "log(a)*(1/log(10))"),
    *_bidirectional("hyperbolic cosine", "exp(a) + exp(-a)", "2*cosh(a)"),
    Identity("hyperbolic cosine alone", "cosh(a)", "(exp(a) + 1/exp(a))*(1/2)"),
    Identity("hyperbolic sine", "exp(a) - exp(-a)", "2*sinh(a)"),
    *_bidirectional("hyperbolic tangent", "sinh(a)/cosh(a)", "tanh(a)"),
    Identity("hyperbolic cotangent", "cosh(a)/sinh(a)", "1/tanh(a)"),
    *_bidirectional("hyperbolic sine by the tangent", "tanh(a)*cosh(a)", "sinh(a)"),
    Identity("hyperbolic squares", "cosh(a)*cosh(a) - sinh(a)*sinh(a)", "1 + 0*a"),
    Identity("square of the hyperbolic cosine", "cosh(a)*cosh(a)", "1 + sinh(a)*sinh(a)"),
    Identity("hyperbolic double angle", "sinh(a)*cosh(a)", "sinh(2*a)*(1/2)"),
)

TRIGONOMETRY = (
    Identity("Pythagoras", "sin(a)*sin(a) + cos(a)*cos(a)", "1 + 0*a"),
    Identity("one less a squared sine", "1 - sin(a)*sin(a)", "cos(a)*cos(a)"),
    Identity("one less a squared cosine", "1 - cos(a)*cos(a)", "sin(a)*sin(a)"),
    *_bidirectional("tangent", "sin(a)/cos(a)", "tan(a)"),
    Identity("cotangent", "cos(a)/sin(a)", "1/tan(a)"),
    Identity("sine by the tangent", "tan(a)*cos(a)", "sin(a)"),
    Identity("secant by the tangent", "1/(cos(a)*cos(a))", "1 + tan(a)*tan(a)"),
    Identity("sine times cosine", "sin(a)*cos(a)", "sin(2*a)*(1/2)"),
    Identity("sine of a double angle", "sin(2*a)", "2*(sin(a)*cos(a))"),
    Identity("cosine of a double angle", "cos(a)*cos(a) - sin(a)*sin(a)", "cos(2*a)"),
    Identity("sine of an arctangent", "sin(atan(a))", "a/hypot(1, a)"),
    Identity("cosine of an arctangent", "cos(atan(a))", "1/hypot(1, a)"),
    Identity("sine of an arccosine", "sin(acos(a))", "sqrt((1 - a)*(1 + a))"),
    Identity("cosine of an arcsine", "cos(asin(a))", "sqrt((1 - a)*(1 + a))"),
)

SYMMETRIES = (
    *(Identity(f"{f} is odd", f"{f}(-a)", f"-{f}(a)") for f in ("sin", "tan", "atan", "sinh", "tanh", "erf")),
    *(Identity(f"{f} is even", f"{f}(-a)", f"{f}(a)") for f in ("cos", "cosh", "abs")),
)

RULES = ALGEBRA + POWERS + EXPONENTIALS + TRIGONOMETRY + SYMMETRIES
