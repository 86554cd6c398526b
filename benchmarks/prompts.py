"""The prompts of the end-to-end benchmarks, each a user's turn in a chat.

A model wrote them before any was timed. Tune drafting on other prompts, so that these stay a test.
"""

EDITS = [
    "Correct the spelling in this paragraph, and change nothing else.\n\n"
    "The libary will be closed on Wendesday while the heating is repaired. Books that are due on "
    "that day can be returned untill the end of the week without a fine. We are sorry for the "
    "inconvenience, and we hope to welcome you back to a warmer building on Thursday morning.",
    "Add type hints to this function. Reply with the code only.\n\n"
    "def moving_average(values, window):\n    averages = []\n"
    "    for start in range(len(values) - window + 1):\n"
    "        chunk = values[start:start + window]\n"
    "        averages.append(sum(chunk) / window)\n    return averages",
    "Fix the grammar of this message.\n\n"
    "Me and my colleague has looked at the contract you sended last week. There is two clauses "
    "that we does not understand, and the delivery date are earlier than we agreed on the phone. "
    "Could you calls us before Friday so that we can goes through it together?",
    "Rename the variable x to total in this JavaScript. Reply with the code only.\n\n"
    "function basketPrice(items, discount) {\n  let x = 0;\n  for (const item of items) {\n"
    "    x += item.price * item.quantity;\n  }\n  if (discount) {\n    x -= x * discount;\n  }\n"
    "  return x;\n}",
    "Turn these instructions into a numbered list.\n\n"
    "Rinse the rice until the water runs clear. Put it in a pan with twice its volume of cold "
    "water. Bring it to the boil and cover it with a lid. Simmer for twelve minutes on the lowest "
    "heat. Leave it to stand for five minutes before you serve it.",
    "Reformat this JSON with one key on each line.\n\n"
    '{"station": "North Ridge", "elevation": 1840, "temperature": -3.5, "wind": "north-west", '
    '"snow_depth": 62, "lifts_open": true, "updated": "07:45"}',
    "Add the missing capital letters and punctuation to this text.\n\n"
    "we left lisbon early on saturday and drove north along the coast the weather was poor so we "
    "stopped in a small town for lunch maria wanted to see the castle but it was closed for "
    "repairs by the time we reached porto it was already dark",
    "This SQL query has a misspelt keyword. Write the corrected query.\n\n"
    "SELECT customers.name, COUNT(orders.id) AS order_count\nFORM customers\n"
    "JOIN orders ON orders.customer_id = customers.id\nWHERE orders.status = 'shipped'\n"
    "GROUP BY customers.name\nORDER BY order_count DESC;",
    "Rewrite this paragraph in the past tense.\n\n"
    "The beekeeper opens the hive at noon, when most of the workers are out in the fields. She "
    "lifts each frame toward the light and looks for eggs. The queen hides near the bottom of the "
    "box, and the colony seems calm. She closes the lid and writes the date in her notebook.",
    "This C function reads one element past the end of the array. Write the fixed function.\n\n"
    "int largest(const int *numbers, int count) {\n    int best = numbers[0];\n"
    "    for (int i = 1; i <= count; i++) {\n        if (numbers[i] > best) {\n"
    "            best = numbers[i];\n        }\n    }\n    return best;\n}",
]

OPEN_ENDED = [
    "Begin a story about a clockmaker who is afraid of the dark.",
    "Why do some birds migrate while others stay all winter?",
    "Write a short poem about a city after rain.",
    "I have just moved abroad and know nobody. What would you advise?",
    "Write a Python function that tells whether a year is a leap year.",
    "Describe an imaginary planet to a child.",
    "Argue for or against homework in primary schools.",
    "Suggest something unusual to cook for six guests, and say why.",
    "How did the printing press change Europe?",
    "Write a toast for a friend who is retiring from the fire service.",
]

# A text, and the eight fields to fill from it. A field is a string unless it names another type.
_RECORDS = [
    (
        "Nora Lindqvist, 34, is a dentist in Malmo, Sweden. She is married and speaks Swedish.",
        "first_name last_name age:integer occupation city country is_married:boolean language",
    ),
    (
        "Order 5521: three blue desk lamps at 24.50 euros each for Omar Haddad, paid, sent by DHL.",
        "order_id:integer product colour quantity:integer unit_price:number customer "
        "paid:boolean carrier",
    ),
    (
        "The Salt Road by Ines Duarte is a 312-page mystery in English. Heron Press published it "
        "in 2019, and it is still in print.",
        "title author pages:integer genre language publisher year:integer in_print:boolean",
    ),
    (
        "KLM flight 1142 leaves Oslo for Amsterdam at 06:30 from gate D4. It is on time, and my "
        "seat is 14C.",
        "airline flight_number:integer origin destination departure_time gate delayed:boolean seat",
    ),
    (
        "For sale: a red 2016 Toyota Yaris, petrol, manual, 71000 km, 8900 dollars.",
        "make model year:integer colour fuel transmission mileage_km:integer price:integer",
    ),
    (
        "Monday in Quito: cloudy, between 9 and 19 degrees, humidity 80 percent, wind from the "
        "east, rain expected.",
        "day city conditions low:integer high:integer humidity:integer wind_direction rain:boolean",
    ),
    (
        "Bug 208, reported by Priya against version 3.2 on Linux: the export button crashes the "
        "editor. High priority, assigned to Tom, still open.",
        "id:integer reporter version platform summary priority assignee resolved:boolean",
    ),
    (
        "Lentil soup is an easy vegetarian Turkish starter. It serves four, takes 35 minutes and "
        "has 280 calories a bowl.",
        "name cuisine course difficulty servings:integer minutes:integer calories:integer "
        "vegetarian:boolean",
    ),
    (
        "A furnished flat at 12 Mill Lane, Leeds has two bedrooms and one bathroom on the third "
        "floor. The rent is 950 pounds, and pets are not allowed.",
        "street city bedrooms:integer bathrooms:integer floor:integer monthly_rent:integer "
        "furnished:boolean pets_allowed:boolean",
    ),
    (
        "Invent a character for a fantasy game.",
        "name species profession level:integer weapon home_town hit_points:integer is_evil:boolean",
    ),
]


def _record(text: str, fields: str) -> tuple[str, dict]:
    types = {name: kind or "string" for name, _, kind in (x.partition(":") for x in fields.split())}
    schema = {
        "type": "object",
        "properties": {name: {"type": kind} for name, kind in types.items()},
        "required": list(types),
        "additionalProperties": False,
    }
    return f"{text}\n\nAnswer with a JSON object.", schema


RECORDS = [_record(*each) for each in _RECORDS]

QUESTIONS = [
    form.format(topic)
    for topic in (
        *("volcanoes", "chess", "the Roman Empire", "vaccines"),
        *("jazz", "solar power", "coral reefs", "inflation"),
    )
    for form in (
        "Tell me about {}.",
        "What do people often get wrong about {}?",
        "Write the opening of a lecture on {} for first-year students.",
        "My ten-year-old asked me about {} at dinner. How could I explain the basics?",
    )
]
