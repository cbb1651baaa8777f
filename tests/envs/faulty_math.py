"""`math`, with a math-verify that raises for one task."""

from forkgym_envs.math import environment


class Math(environment.Math):
    def load(self, task):
        if task.id == "faulty":
            import math_verify.grader

            math_verify.grader.sympy_expr_eq = lambda *_: 1 / 0
