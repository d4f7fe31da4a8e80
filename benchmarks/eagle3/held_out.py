"""The prompts that a head is measured on. Training has neither their subjects nor their wording."""

# What the prompts are about. No training prompt has a word that starts with one of these.
SUBJECTS = (
    *("volcan", "tide", "vaccin", "inflat", "chess", "beekeep", "lighthouse", "violin"),
    *("marathon", "landlord", "palindrom", "celsius", "fahrenheit", "stack", "vowel", "ferry"),
    *("seedling", "bridge", "otter", "telescop", "sourdough"),
)
_FERRY = (
    "The ferry left the island at six, before the bakery had opened. Marta stood at the rail with "
    "a crate of seedlings. She had promised her brother that they would be planted by Sunday, but "
    "the forecast spoke of frost, and the road from the harbour was still closed."
)
_BRIDGE = (
    "The council voted on Tuesday to shut the old bridge to cars for eighteen months. Engineers "
    "had found rust in two of its cables. Shopkeepers on the north bank fear for their trade, "
    "while cyclists have asked for the closure to be made permanent."
)
_OTTERS = (
    "Sea otters have no blubber, and rely on very dense fur to stay warm. They eat a quarter of "
    "their weight each day, mostly urchins. Where otters vanish, the urchins multiply and strip "
    "the kelp on which many fish depend."
)
_TELESCOPE = (
    "A mirror for the new telescope arrived last month, after nine years of polishing. It is so "
    "heavy that the mountain road had to be widened. Astronomers hope to take their first images "
    "in the spring, if the dome is finished by then."
)
PROMPTS = {
    "Questions": (
        "I never understood volcanoes. What makes one erupt?",
        "Where do the tides come from?",
        "My son asked me what vaccines do inside the body. What should I say?",
        "Prices keep rising. Who wins and who loses from inflation?",
    ),
    "Prose": (
        "Spin me a yarn in which a lighthouse keeper finds a violin.",
        "My landlord has ignored a broken heater for weeks. Put together a firm complaint.",
        "I need a toast for a friend who has just run her first marathon.",
        "Our beekeeping club wants a welcome page for its newsletter. Have a go at it.",
    ),
    "Code": (
        "Is there a neat way to detect palindromes in Python?",
        "I need JavaScript that turns Celsius into Fahrenheit.",
        "Could I see a stack with push and pop, done in Python?",
        "My homework is to tally the vowels of a sentence in Java. Help!",
    ),
    "Summaries": (
        f"{_FERRY}\n\nBoil that down for me.",
        f"{_BRIDGE}\n\nI'm in a hurry. What's the gist?",
        f"{_OTTERS}\n\nRetell this so that my niece could follow it.",
        f"{_TELESCOPE}\n\nWhat should a reader take away from the above?",
    ),
}
SECOND_TURNS = (
    "Hmm, I'm not convinced. Have another try.",
    "Good. Now suppose that I had only a minute to read it.",
    "Which bit of that might trip me up?",
    "Carry on from where you stopped.",
)
