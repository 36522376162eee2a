"""Twenty prompts of different kinds, written for the benchmarks."""

VARIED = (
    "When Anna and Tom left the office, Tom handed the keys to",
    "The Eiffel Tower is in the city of",
    "1, 2, 3, 4, 5,",
    "def add(a, b):\n    return a +",
    "The war lasted from 1732 to 17",
    "The keys to the cabinet",
    "Der Hund läuft schnell über die",
    "cat dog fish cat dog fish cat dog",
    "She opened the door and saw",
    "The opposite of hot is",
    "Monday, Tuesday, Wednesday,",
    "To be, or not to be, that is the",
    "import numpy as",
    "Q: What is 7 + 5? A:",
    "The nurse said that",
    '"I am tired," he said, "and I want to',
    "Water freezes at zero degrees",
    "https://www.example.",
    "The Chief Executive Officer (CE",
    "Hello",
)
