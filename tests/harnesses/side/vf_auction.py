"""An endless verifiers taskset for two seats, in which the buyer pays the price that it names."""

from itertools import count

import verifiers.v1 as vf

__all__ = ["AuctionEnv", "AuctionTaskset"]


class Seats(vf.EnvConfig):
    seller: vf.AgentConfig = vf.AgentConfig()
    buyer: vf.AgentConfig = vf.AgentConfig()


class AuctionEnv(vf.Env[Seats]):
    async def run(self, task, agents):
        pitch = await agents.seller.run(task)
        offer = vf.Task(vf.TaskData(prompt=f"Make an offer. {pitch.last_reply}"))
        bid = await agents.buyer.run(offer)
        pitch.record_reward("price", float(bid.last_reply))
        bid.record_reward("saving", 10 - float(bid.last_reply))


class AuctionTaskset(vf.Taskset[vf.Task, vf.TasksetConfig]):
    INFINITE = True

    def load(self):
        return (vf.Task(vf.TaskData(prompt=f"Praise lot {lot}.")) for lot in count())
