"""The one table that every row prints into."""


class Row:
    def __init__(self, number):
        self.number = number

    @staticmethod
    def heading():
        print("| Row | Work | fumehood | Peer | Ratio | Aim | Others |\n" + "|---" * 7 + "|", flush=True)

    def line(self, work, ours, aim="", met=True, *, peer="", ratio=None, others=""):
        verdict = aim and f"{aim}: {'met' if met else 'MISSED'}"
        cells = self.number, work, ours, peer, "" if ratio is None else f"{ratio:.2f}", verdict, others
        print("|", " | ".join(cells), "|", flush=True)

    def compare(self, work, unit, ours, peers, aim=None, *, against=None, others=None, more_is_better=False):
        """Gives the ratio to the peer named, or else to the best of `peers`. `others` are only shown."""
        against = against or (max if more_is_better else min)(peers, key=peers.get)
        ratio = ours / peers[against] if more_is_better else peers[against] / ours
        rest = (peers | (others or {})).items()
        self.line(
            work,
            f"{figure(ours)} {unit}",
            f"{aim}" if aim else "",
            ratio >= (aim or 0),
            peer=f"{against} {figure(peers[against])}",
            ratio=ratio,
            others=", ".join(f"{name} {figure(each)}" for name, each in rest if name != against),
        )
        return ratio


def figure(number):
    return f"{number:,.{0 if number >= 20 else 1 if number >= 3 else 2}f}"
