"""The result of one hypothesis test."""

import math
from dataclasses import dataclass

from jaxreg.report import summary
from jaxreg.report.summary import Printable, Summary, format_df, format_number, format_pvalue


@dataclass(frozen=True, repr=False)
class HypothesisTest(Printable):
    """A test statistic and its p-value. It prints as one line.

    Attributes
    ----------
    name, symbol : str
        The names of the test and of its statistic, such as ``"F"``.
    statistic, pvalue : float
    df : int or None
        The degrees of freedom of χ², or of the numerator of F.
    df_resid : float
        The degrees of freedom of the denominator of F; infinite for χ².
    remark : str
        Any condition that the test is subject to.
    """

    name: str
    symbol: str
    statistic: float
    pvalue: float
    df: int | None = None
    df_resid: float = math.inf
    remark: str = ""

    def __repr__(self) -> str:
        text = f"{self.symbol} = {self._format_statistic()}"
        if self.df is not None:
            text += f" on {self._format_df()} df"
        pvalue = f"p {'' if self.pvalue < 1e-16 else '= '}{format_pvalue(self.pvalue)}"
        return f"{self.name}: {text}, {pvalue}{self.remark and f' ({self.remark})'}"

    def _create_summary(self, max_rows: int | None) -> Summary:
        columns = {self.symbol: [self._format_statistic()]}
        columns |= {} if self.df is None else {"df": [self._format_df()]}
        columns["p"] = [format_pvalue(self.pvalue)]
        return summary.render_summary([], [self.name], columns, [self.remark] * bool(self.remark))

    def _format_statistic(self) -> str:
        is_fixed_point = self.symbol != "F" and abs(self.statistic) < 1e9
        return f"{self.statistic:.3f}" if is_fixed_point else format_number(self.statistic)

    def _format_df(self) -> str:
        denominator = "" if math.isinf(self.df_resid) else f" and {format_df(self.df_resid)}"
        return f"{self.df:,}{denominator}"
