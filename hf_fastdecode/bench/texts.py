"""Requests whose answers repeat much of their prompt, and some whose answers do not."""

_FUNCTIONS = [
    """def summarise(orders, tax_rate):
    result = {"count": 0, "total": 0.0, "largest": None}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"] * (1 + tax_rate)
        result["count"] += 1
        result["total"] += amount
        if result["largest"] is None or amount > result["largest"]:
            result["largest"] = amount
    return result""",
    """def merge(left, right):
    result = []
    i, j = 0, 0
    while i < len(left) and j < len(right):
        if left[i] <= right[j]:
            result.append(left[i])
            i += 1
        else:
            result.append(right[j])
            j += 1
    result.extend(left[i:])
    result.extend(right[j:])
    return result""",
    """def read_settings(path):
    result = {}
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, 1):
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            if "=" not in line:
                raise ValueError(f"line {number} has no value")
            name, value = line.split("=", 1)
            result[name.strip()] = value.strip()
    return result""",
    """def distances(graph, start):
    result = {start: 0}
    queue = collections.deque([start])
    while queue:
        node = queue.popleft()
        for neighbour in graph.get(node, []):
            if neighbour not in result:
                result[neighbour] = result[node] + 1
                queue.append(neighbour)
    return result""",
]
_PARAGRAPHS = [
    "The town library opend in 1924, in a building that had once been a grain store. For its first ten years it had "
    "only one room, and readers had to ask at the desk for every book. A second floor was added after the war, and a "
    "room for children followed in 1971. Today it lends more then two hundred thousand books a year, and it stays open "
    "late on Thursdays so that people can visit after work. The council plans to repair the roof next summer.",
    "Bread needs only flour, water, salt and yeast, but it also needs time. Mix the dough in the evening and leave it "
    "in a cool place untill morning. Fold it twice, shape it gently, and let it rise again while the oven heats. A "
    "heavy pot with a lid keeps the steam in, which gives the loaf a thin and crisp crust. Let it cool for at least an "
    "hour before you cut it, becuase the inside is still baking when it comes out.",
    "Our team moved the billing service to a new database last month. We copied the old records first, and then wrote "
    "every change to both systems for two weeks. Each night a script compared the two and reported any diffrence. When "
    "it had found none for five days, we switched the readers over, one region at a time. No customer noticed the "
    "change, and the slowest querys now take a tenth of the time that they used to.",
    "Swifts spend almost all of their lives in the air. They eat, drink and even sleep while flying, and they land "
    "only to raise there young. Each spring they travel from central Africa to the same roof that they used the year "
    "before. Because modern houses have few gaps to nest in, their numbers have fallen sharply, and many towns now ask "
    "builders to put hollow bricks into new walls so that the birds can find a home agian.",
]
TASKS = {
    "edit": [
        f"Rename the variable `result` to `out` in this function.\n\n```python\n{each}\n```" for each in _FUNCTIONS
    ],
    "correct": [f"Correct the spelling in this paragraph, and repeat all of it.\n\n{each}" for each in _PARAGRAPHS],
    "chat": [
        "Tell me a story about a lighthouse keeper.",
        "What should I think about before adopting a dog?",
        "Why do we have seasons?",
        "How can I get better at public speaking?",
    ],
}
