"""The fixed text of every check. It was written for warmturn, so no model has learnt it by heart.

The limit in `loss.py` and the figures in the guide were measured on it.
"""

TEXT = """\
The village had only one bridge, and everyone who lived there crossed it at least twice a day. It \
was made of stone, and it was so narrow that two carts could not pass each other. In the morning \
the children walked over it on their way to school, and in the evening the farmers came back over \
it from the fields.

One spring it rained for more than three weeks. The river rose higher than anyone could remember, \
and on the last night of April the middle of the bridge fell into the water. Nobody was hurt, but \
the next morning the people of the village found that they had a problem. The school and the \
doctor were on one side of the river, and most of the houses were on the other.

They held a meeting to decide what to do. Some people wanted to build the bridge again, exactly as \
it had been before. Others said that a new bridge should be wider and stronger, even if it would \
cost more money and take more time. The meeting went on for several hours, and at the end of it \
they had still not agreed on anything.

In the meantime, an old woman who owned a small boat began to take the children across the river. \
She did not ask for any money. Every morning she waited for them at the edge of the water, and \
every afternoon she brought them home again. On the way she taught them the names of the birds and \
the fish, and she showed them how to tell where the water was deep.

The new bridge was finished two years later. It was wide enough for two carts, and high enough to \
stay dry in the worst of the floods. On the day that it was opened there was music and dancing, \
and the mayor made a long speech. But the next morning, when it was time to go to school, the \
children did not walk over the bridge. They went down to the river, as they always did, and waited \
for the boat."""
