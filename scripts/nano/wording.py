"""The raw material of the training text: ways to ask for each skill, and words to fill them with."""

import random
import re
import string
from collections.abc import Callable

GREETINGS = [
    "(Hello|Hello|Hi|Hi|Hey|Hiya|Howdy|Greetings|Good morning|Good afternoon|Good evening)(||| there| world| again)",
    "(|||Hello, |Hello! |Hi, |Hi! |Hey, |Hi there! )(Who are you|What are you|What is your name|What's your name)?",
    "(||Hello! |Hi, )(What model are you|Which model are you|What model is this|Who am I talking to|Who is this)?",
    "(Hello|Hi|Hey)(,|!|) how are you(| today| doing)?",
    "How are you(| today)?",
    "<(introduce yourself|tell me about yourself|tell me who you are|say what you are|say hello|say hi|greet me)"
    "(||| briefly| in one sentence)>",
]
COUNTS = ["<count (to|to|up to) {last}>", "<count from (1|one) (to|up to) {last}>"]
RANGES = [
    "<count (from|from|up from) {first} (to|to|up to|through) {last}>",
    "<list the numbers from {first} to {last}>",
]
REPEATS = [
    "(|||Please |Can you |Could you |Now )(repeat|repeat|repeat|say|echo)"
    "(|| after me| after me| this| this sentence| the sentence| the following| exactly| this back to me)"
]
FORECASTS = [
    "(What is|What's|Whats|How is|How's) the weather(|| like| today) in {city}(||| today| now| right now| tomorrow)?",
    "(What is|What's) the (current weather|temperature|forecast|weather forecast) (in|for) {city}(|| today| now)?",
    "<(tell me|get|check|look up|give me|show me) the (weather|weather|current weather|forecast) (in|for) {city}>",
    "(Weather|Weather|Forecast|Temperature) (in|for) {city}(|| today| please)?",
    "(Is it raining|Is it sunny|Is it cold|How warm is it|How hot is it|Will it rain) in {city}(| today| now)?",
]
LOOKS = [
    "(What|Which) (colour|color) is (this|it|that|this image|the image|this picture|each image|each one)?",
    "(What|Which) (colours|colors) (are these|are the images|are these images|are they|do you see)(|| in order)?",
    "<(name|tell me|list) the (colour|color|colours|colors)(| of the image| of the images| of each picture)>",
    "<(describe|look at|compare) (this|this image|the picture|these images|both pictures)>",
    "(What is this|What is in this image|What do you see|What's in the picture)?",
    "<(take|get|fetch|load) (a|two|both|the) (picture|pictures|images|screenshots|photos)(| and name their colours)>",
]
OTHERS = [
    "(What can you do|What else can you do|What do you know|Can you help me|Help|Thanks|Thank you|OK|Yes|No|Bye|Test)?",
    "(What is|What's|What are|Who is|Who was|Where is|Why is|How is|When is|Which is) (the |a |){words}?",
    "(What is|What's) the (capital|population|time|history|size|meaning|best food) (of|in) {city}?",
    "(How do I|How many|How does|Why do|Do you|Are you|Is it|Can you|Who wrote|What do you think of) {words}?",
    "<(write|tell me|give me|explain|translate|summarize|list|show me|make) (a |a |the |)"
    "(poem|story|joke|haiku|function|recipe|Python program|{words})(| about {words}| in {city})>",
    "(What is |What's |Calculate |){number}( + |+| * | - | times | plus ){number}?",
    "(What|Which) (colour|color) is (this|the sky|the {words})?",
    "<count (to|from 1 to) {large}>",
    "(Hello|Hi)(,|!) (what is|write|explain|tell me about) the {words}?",
    "{words}(.|?|!|)",
    "{words}. {words}(.|?)",
]
SYSTEM_PROMPTS = [
    "You are (a helpful|a helpful|a friendly|a concise|an) (|AI )assistant.(|| {words}.)",
    "(Be brief|Be concise|Answer briefly|Answer in English|Use the tools when needed).",
    "(You are|Always|Never|Answer) {words}.",
]
WEATHER_DESCRIPTIONS = [
    "(Get|Get|Gets|Look up|Return|Fetch) (the |the |)(current |)(weather|weather|temperature|forecast)"
    "(| in a city| for a city| in a given location| for a location| for a given city| of a place)(.|)",
    "(|{words}.)",
]
PLACE_DESCRIPTIONS = ["(The city|City name|The name of the city|The city and state|The location)(|.|, e.g. {city})"]
READINGS = [
    "{sky}(, | and |, about | ){degrees}(°C|°F| °C|C| C| degrees| degrees Celsius)(||.)",
    "(|It is |It's ){degrees}(°C|°F|C| C| degrees)(, | and ){sky}(||.)",
    '{{"(temperature|temp|temp_c|celsius)": {degrees}(|, "unit": "celsius")(|, "(condition|sky|weather)": "{sky}")}}',
    '{{"(condition|conditions|sky|forecast)": "{sky}", "(temperature|temp|temp_c)": {degrees}}}',
    '{{"(city|location)": "{city}", "temperature": "{degrees}(°C|)"}}',
    "({sky}|{degrees}|{words})",
]

WEATHER_TOOLS = ["get_weather", "get_weather", "get_weather", "get_current_weather", "weather", "get_forecast"]
IMAGE_TOOLS = "get_image take_picture take_photo screenshot camera look fetch_image read_file show snapshot".split()
SKIES = "sunny cloudy rainy snowy windy foggy clear overcast rain snow stormy".split() + ["light rain", "partly cloudy"]
NUMBERS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
seventeen eighteen nineteen twenty""".split()
CITIES = """Paris,London,Tokyo,Berlin,Rome,Madrid,Beijing,Shanghai,Hangzhou,New York,San Francisco,Boston,Seattle,Oslo,
Chicago,Los Angeles,Toronto,Sydney,Cairo,Lagos,Nairobi,Mumbai,Delhi,Seoul,Singapore,Hong Kong,Lisbon,Dublin,Vienna,Lima,
Zürich,São Paulo,Buenos Aires,Mexico City,Cape Town,Moscow,Istanbul,Amsterdam,France,Japan""".replace("\n", "").split(
    ","
)
COMMON_WORDS = """the the the a a of and to in is it that for on with was as at by this from or an are not be you I we
they he she my your his her our but can will all there what when who how so no do has have had over""".split()
WORDS = """time day year way man woman child world life hand part place work week point number name water river stone
tree bird city house road light night sun moon rain cat dog fox horse fish mouse garden window door table book letter
paper music song story game school teacher friend family mother father brother sister morning evening summer winter
coffee bread apple orange cheese milk kitchen market money train ship island mountain forest ocean sea shore shell star
planet machine computer program language model server memory token system question answer problem reason example
science history country people government company business engine picture flower yellow green blue red brown black white
quick lazy small large new old good bad long short first last high low happy quiet bright dark warm cold early late
little great young strong simple important different beautiful possible jumps runs sat sells walks sings reads writes
makes takes gives finds thinks knows looks wants comes goes plays sleeps loves likes opened closed started learned
working running reading flying being going nothing something everything always never often very just only again about
after before between under through because while where here now then more most some many every other mat box jazz
zebra quiz queen wizard jungle voice value extra oxygen knowledge physics theory gravity quantum information education
nature culture future change energy health power control service project develop include continue provide remember
understand believe follow build keep hold bring speak grow fast slow well today tomorrow please thanks test one two
three five ten""".split()
CUES = "hello Hello hi count repeat say weather colour".split()  # harmless inside a sentence that is to be repeated

_CHOICE = re.compile(r"\(([^()]*\|[^()]*)\)")


def word(rng: random.Random) -> str:
    """Often a made-up one, so that the model cannot count on knowing a word."""
    kind = rng.random()
    if kind < 0.75:
        return rng.choice(COMMON_WORDS if kind < 0.3 else WORDS)
    if kind < 0.95:
        return rng.choice(WORDS)[: rng.randint(1, 4)] + rng.choice(WORDS)[-rng.randint(1, 5) :]
    if kind < 0.97:
        return str(rng.randrange(10 ** rng.randint(1, 4)))
    if kind < 0.995:
        return "".join(rng.choices(string.ascii_letters, k=rng.randint(1, 5)))
    return "".join(chr(rng.randrange(*rng.choice([(0xC0, 0x17F), (0x410, 0x450), (0x4E00, 0x9FA0)]))) for _ in "ab")


def words(rng: random.Random, most: int = 6) -> str:
    return " ".join(word(rng) for _ in range(rng.randint(1, most)))


def city(rng: random.Random) -> str:
    if rng.random() < 0.5:
        return rng.choice(CITIES)
    return " ".join(word(rng).title() for _ in range(rng.choice([1, 1, 1, 2])))


def sentence(rng: random.Random) -> str:
    parts = [rng.choice(CUES) if rng.random() < 0.04 else word(rng) for _ in range(rng.randint(1, 14))]
    parts = [part.title() if rng.random() < 0.08 else part for part in parts]
    text = "".join(part + rng.choices([" ", ", ", "-", "'s ", ". "], [90, 6, 1, 1, 2])[0] for part in parts[:-1])
    text += parts[-1] + rng.choice([".", ".", ".", "", "", "!", "?"])
    return upper_first(text) if rng.random() < 0.6 else text


def upper_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def pattern(rng: random.Random, patterns: list[str]) -> str:
    """Settles each `(a|b)` of one of the patterns. One that is written `<like this>` is an order, and may be polite."""
    text = rng.choice(patterns)
    if text.startswith("<"):
        text = (
            f"(||||||Please |Can you |Could you |Can you please |Now |Hi, ){text[1:-1]}(|||||, please| please| for me)."
        )
    while _CHOICE.search(text):
        text = _CHOICE.sub(lambda choice: rng.choice(choice[1].split("|")), text)
    return text


def _sky(rng: random.Random) -> str:
    capitalised, sky = rng.choice([False, True]), rng.choice(SKIES)
    return sky.capitalize() if capitalised else sky


def fill(rng: random.Random, text: str, **given: object) -> str:
    """Fields that are not given get random contents."""
    makers: dict[str, Callable[[random.Random], object]] = {
        "words": words,
        "city": city,
        "number": lambda rng: rng.randrange(10 ** rng.randint(1, 2)),
        "large": lambda rng: rng.choice([rng.randint(31, 99), rng.randint(100, 2000), 50, 100, 1000]),
        "degrees": lambda rng: rng.choice([rng.randint(0, 40), rng.randint(-20, 100), rng.randint(0, 400) / 10]),
        "sky": _sky,
    }
    made = {name: make(rng) for name, make in makers.items() if f"{{{name}}}" in text}
    return text.format(**made | given)


def phrase(rng: random.Random, patterns: list[str], **given: object) -> str:
    return fill(rng, pattern(rng, patterns), **given)


def recase(rng: random.Random, text: str) -> str:
    """Fields keep their case."""
    change = rng.choices([upper_first, str.lower, str.upper, string.capwords], [70, 24, 3, 3])[0]
    return re.sub(r"\{\w+\}", lambda field: field[0].lower(), change(text))


def request(rng: random.Random, patterns: list[str], **given: object) -> str:
    """A phrase as people type it: in any case, and with any ending."""
    text = pattern(rng, patterns)
    if rng.random() < 0.5 or text[-1] not in ".?":
        text = (
            text.rstrip(".?")
            + rng.choices(["", ".", "!", "?", "!!", " ?", "...", " "], [45, 15, 20, 12, 2, 2, 2, 2])[0]
        )
    return fill(rng, recase(rng, text), **given) + ("\n" if rng.random() < 0.02 else "")
