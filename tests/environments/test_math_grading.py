"""Which replies `math` pays for, and which golds it refuses."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.environments.math_episodes import CASES, boxed, build, load, reward, task

from forkgym import GymError, Ungradable


@pytest.fixture(scope="module")
def math(tmp_path_factory):
    return build(tmp_path_factory.mktemp("math"))


def table():
    question = ""
    for line in (CASES / "answers.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("? "):
            question = line[2:].replace("\\n", "\n")
        elif line and not line.startswith("#"):
            gold, right, wrong = line.split(" | ")
            yield pytest.param(question, gold, right.split(" ;; "), wrong.split(" ;; "), id=gold)


@pytest.mark.parametrize(("question", "gold", "right", "wrong"), list(table()))
def test_right_answers_are_paid_and_wrong_ones_are_not(math, question, gold, right, wrong):
    problem = task(question, gold)
    paid = [each for each in (*right, *wrong) if reward(math, problem, boxed(each))]
    assert paid == right
    assert reward(math, problem, *math.solution(problem)) == 1
    attempts = math.wrong_solutions(problem)
    assert attempts
    assert [each for each in attempts if reward(math, problem, *each)] == []


@pytest.mark.parametrize("kind", sorted(each.parent.name for each in CASES.glob("*/tasks.jsonl")))
def test_each_reply_to_a_file_of_tasks_gets_its_reward(math, kind):
    tasks = load(CASES / kind / "tasks.jsonl")
    replies = [
        json.loads(line) for line in (CASES / kind / "replies.jsonl").read_bytes().splitlines()
    ]
    found = [reward(math, tasks[each["id"]], each["reply"]) for each in replies]
    assert found == [each["reward"] for each in replies]


def test_options_reach_the_prompt_and_an_index_is_matched_by_its_option(math):
    problem = load(CASES / "choices.jsonl")["a"]
    prompt = math.reset(problem, 0)[0]["content"]
    assert "C. Saturn" in prompt and "the letter of your answer" in prompt
    answers = ("C", "(C)", "C. Saturn", r"\text{Saturn}", "2", "B", "B, C", "Venus")
    assert [reward(math, problem, boxed(each)) for each in answers] == [1, 1, 1, 1, 0, 0, 0, 0]


def test_each_of_many_options_is_told_from_the_others(math):
    options, letters = [str(number) for number in range(12, 0, -1)], "ABCDEFGHIJKL"
    for letter, text in zip(letters, options, strict=True):
        problem = task("Choose.", letter, choices=options)
        paid = [each for each in (*letters, *options) if reward(math, problem, boxed(each))]
        assert paid == [letter, text]


def test_a_story_reaches_the_prompt(math):
    (problem,) = load(CASES / "story.jsonl").values()
    assert "36 marbles" in math.reset(problem, 0)[0]["content"]
    assert reward(math, problem, boxed(9)) == 1


@pytest.mark.parametrize(
    ("file", "words", "kept"),
    [("nan-gold.csv", "no answer", ["4"]), ("one-wordy-gold.jsonl", "has words", ["7", "9"])],
)
def test_a_bad_gold_stops_the_file_unless_it_is_skipped(file, words, kept):
    with pytest.raises(GymError, match=f"(?s){words}.*--skip-bad-rows"):
        load(CASES / file)
    tasks = load(CASES / file, skip_bad_rows=True).values()
    assert [each.private["answer"] for each in tasks] == kept


@pytest.mark.parametrize(
    ("gold", "words"),
    [
        ("She has 16-3-4=9 eggs, and makes 9*2=18.", "has words"),
        ("It means that they lie in one plane.", "has words"),
        ("$x$ for $x>0$ and 0 otherwise", "several cases"),
        ("3,5", "a decimal or a list"),
        ("@@#", "cannot be read"),
        (r"\frac{1}{", "ends in the middle"),
        ("(" * 900 + "1" + ")" * 900, "nested too deeply"),
        (["0.01", "0.02"], "one of them or all"),
        ({"value": 1}, "--answer-column"),
        ([], "no answer"),
        (float("nan"), "no answer"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_gold_that_no_reply_could_match_is_refused(gold, words):
    with pytest.raises(GymError, match=words):
        task("Solve.", gold)


def test_a_sentence_in_text_loads_and_is_reported_unless_the_question_offers_it(math):
    sentence = "Every large number is in the sequence"
    gold = f"\\text{{{sentence}.}}"
    with pytest.raises(Ungradable, match="is a sentence"):
        math.wrong_solutions(task("What follows?", gold))
    assert math.wrong_solutions(task(f"Write '{sentence}' if it is so.", gold))


@pytest.mark.parametrize(
    ("request_", "reply"),
    [
        ("The last line should be of the form Answer: $Answer (without quotes).", "Answer: 72"),
        ('Remember to put your answer on its own line after "Answer:".', "**Answer:** $72$."),
        ("End with 'ANSWER: <number>'.", "So:\nANSWER: \\boxed{72}"),
        ('Let\'s think step by step and output the final answer after "####".', "8 * 9\n#### 72"),
        ("Put the result in <answer> </answer> tags.", "<answer>\n72\n</answer>"),
        ('Finish your answer with "the answer is (X)".', "So the answer is (72)."),
        ("Format your reply as Final Answer: [number]", "Final Answer:\n72"),
        ('Reply in JSON, such as {"answer": 1}.', '{"work": "8 * 9", "answer": 72}'),
        ("Give your verdict as [[X]].", "It is [[72]]."),
        ("Answer with only the number.", "72"),
        ("Put your final answer within \\boxed{}.", "\\boxed{72}"),
    ],
)
@pytest.mark.parametrize("role", ["user", "system"])
def test_the_format_that_a_row_asks_for_is_read_and_not_contradicted(math, request_, reply, role):
    prompt = [{"role": role, "content": request_}, {"role": "user", "content": "What is 8 * 9?"}]
    problem = task(prompt, "72")
    assert math.reset(problem, 0) == prompt
    assert reward(math, problem, reply) == reward(math, problem, *math.solution(problem)) == 1
    assert reward(math, problem, reply.replace("72", "71")) == 0
    assert reward(math, problem, f"<think>{reply}</think>") == 0


def test_the_format_that_a_row_asks_for_decides_over_a_box(math):
    problem = task("What is 8 * 9? End with a line of the form Answer: $Answer", "72")
    assert reward(math, problem, "\\boxed{72}\nAnswer: 71") == 0
    assert reward(math, problem, "Answer: 71\nNo.\nAnswer: 72") == 1


@pytest.mark.parametrize(
    "request_",
    [
        "The last line should be of the form Answer: $Answer",
        "Put the final answer after ####.",
        "Give only the final answer.",
        'End with "the answer is (X)".',
    ],
)
@pytest.mark.parametrize(
    "reply",
    [
        "### Final Answer:\n\\[\n\\boxed{72}\n\\]",
        "Answer:\n$$\n\\boxed{72}\n$$",
        "#### Step 1: multiply\n8*9\n\n#### Final Answer\n\\boxed{72}",
        "#### Step 1\n\\boxed{72}\n#### Check 2\nThe answer is correct.",
        "\\[\n\\boxed{72}\n\\]\nI multiplied 8 by 9.",
    ],
)
def test_a_box_in_markdown_is_read_whatever_format_the_row_asks_for(math, request_, reply):
    problem = task(f"What is 8 * 9? {request_}", "72")
    assert [reward(math, problem, each) for each in (reply, reply.replace("72", "71"))] == [1, 0]


@pytest.mark.parametrize(
    ("request_", "reply", "paid"),
    [
        ("End with 'Answer: <letter>'.", "**Answer:**\n\\[\nB\n\\]", 1),
        ("End with 'Answer: <letter>'.", "Answer: B\nIf you want another answer: just ask!", 1),
        ("Answer with the letter only.", "$$\nB\n$$", 1),
        ("Answer with the letter only.", "B\n\nVenus is the second planet.", 1),
        ("Answer with the letter only.", "B\n\nOn reflection it is C.", 0),
        ('End with "the answer is (X)".', "The answer is B because Venus is nearer than Earth.", 1),
    ],
)
def test_an_answer_without_a_box_may_be_displayed_or_explained(math, request_, reply, paid):
    problem = task(f"Which is second? {request_}\nA. Mars\nB. Venus\nC. Earth", "B")
    assert reward(math, problem, reply) == paid


@pytest.mark.parametrize(
    "reply",
    [r"They are $x = \boxed{2}$ and $x = \boxed{3}$.", "\\[\\boxed{x=2}\\]\n\\[\\boxed{x=3}\\]"],
)
def test_boxed_values_of_one_variable_are_one_list(math, reply):
    assert [reward(math, task("Solve.", gold), reply) for gold in ("2, 3", "3")] == [1, 0]


@pytest.mark.parametrize("gold", ["x = 2, y = 3", "(2, 3)", "2, 3"])
@pytest.mark.parametrize(
    ("reply", "paid"),
    [
        (r"So $x = \boxed{2}$ and $y = \boxed{3}$.", 1),
        (r"So \(y = \boxed{3}\), \(x = \boxed{2}\).", 1),
        ("\\[\\boxed{x=2}\\]\n\\[\\boxed{y=3}\\]", 1),
        ("- **x** = \\boxed{2}\n- **y** = \\boxed{3}", 1),
        (r"The value of $x$ is $\boxed{2}$, and that of $y$ is $\boxed{3}$.", 1),
        (r"With $t = \boxed{5}$ we get $\boxed{x = 2, y = 3}$.", 1),
        (r"x: \boxed{2}, y: \boxed{3}", 1),
        (r"$y$: $\boxed{3}$ and $x$: $\boxed{2}$", 1),
        ("**x:** \\boxed{2}\n**y:** \\boxed{3}", 1),
        ("Solve for x:\n\\[\\boxed{2}\\]\nThen solve for y:\n\\[\\boxed{3}\\]", 1),
        (r"$x \approx \boxed{2}$, $y \approx \boxed{3}$", 1),
        (r"\boxed{x: 2, y: 3}", 1),
        (r"\boxed{x: 2}, \boxed{y: 3}", 1),
        ("\\boxed{x: 2}\n\\boxed{y: 3}", 1),
        (r"x: \boxed{1}, y: \boxed{5}. That fails, so x: \boxed{2}, y: \boxed{3}", 1),
        (r"x: \boxed{3}, y: \boxed{2}", 0),
        (r"y: \boxed{2}, x: \boxed{3}", 0),
        (r"x: \boxed{2} or y: \boxed{3}", 0),
        (r"\boxed{x: 2} or \boxed{y: 3}", 0),
        (r"x: \boxed{1} or \boxed{2}, y: \boxed{3}", 0),
        (r"x: \boxed{1} or x: \boxed{2}, y: \boxed{3}", 0),
        (r"x: \boxed{1}, x: \boxed{2}, y: \boxed{3}", 0),
        (r"x: \boxed{1}, y: \boxed{5} or x: \boxed{2}, y: \boxed{3}", 0),
        (r"x = \boxed{1}, y = \boxed{5} or x = \boxed{2}, y = \boxed{3}", 0),
        (r"x: \boxed{2}, y: \boxed{3}, z: \boxed{4}", 0),
        (r"x: \boxed{2}, x + y: \boxed{3}", 0),
        (r"Guess: \boxed{2}, Answer: \boxed{3}", 0),
        (r"$x = \boxed{3}$ and $y = \boxed{2}$", 0),
        (r"$x = \boxed{2}$ or $y = \boxed{3}$", 0),
        (r"$x = \boxed{1}$ or $x = \boxed{2}$, and $y = \boxed{3}$", 0),
        (r"$x = \boxed{2}$, and $y = \boxed{4}$ or $y = \boxed{3}$", 0),
        (r"$x = \boxed{2}$, $y = \boxed{3}$, $z = \boxed{4}$", 0),
        (r"$x = \boxed{2}$ and $x + y = \boxed{3}$", 0),
    ],
)
def test_each_variable_may_have_a_box_of_its_own(math, gold, reply, paid):
    assert reward(math, task("Solve the system for x and y.", gold), reply) == paid


@pytest.mark.parametrize(
    ("question", "joiner", "paid"),
    [("How many?", "so", [0, 1]), ("Find $x$.", "and", [1, 0]), ("How many?", "or", [0, 0])],
)
@pytest.mark.parametrize("sign", [" =", ":"])
def test_at_most_one_of_several_boxed_variables_counts_alone(math, question, joiner, paid, sign):
    reply = rf"$x{sign} \boxed{{2}}$ {joiner} $y{sign} \boxed{{3}}$"
    assert [reward(math, task(question, gold), reply) for gold in ("2", "3")] == paid


@pytest.mark.parametrize(
    ("question", "asks_for_x"),
    [
        ("Find x such that x+y=5 and y-x=1.", True),
        ("x+y=5 and y-x=1. Calculate x.", True),
        ("Solve for $x$, given that x+y=5 and y-x=1.", True),
        ("What is the value of x in the system x+y=5, y-x=1?", True),
        ("x+y=5 and y-x=1. Find x. Put your answer in a box.", True),
        ("If the value of y in the figure is one more, find x.", True),
        ("Find x. Then find y.", False),
        ("First find x. How large is y?", False),
        ("Compute the largest y for x in the set.", False),
        ("Find x + 1, where x+y=5 and y-x=1.", False),
    ],
)
def test_the_box_of_the_variable_that_is_asked_for_counts(math, question, asks_for_x):
    reply = r"$x = \boxed{2}$ and $y = \boxed{3}$"
    paid = [reward(math, task(question, gold), reply) for gold in ("2", "3")]
    assert paid == [asks_for_x, not asks_for_x]


SIDES, PARTS = "Find the width and height.", "(a) How many are red? (b) How many are blue?"


@pytest.mark.parametrize(
    ("question", "reply", "paid"),
    [
        (SIDES, r"Width: \boxed{2}, Height: \boxed{3}", ["2, 3", "3"]),
        (SIDES, r"height = \boxed{3} and width = \boxed{2}", ["2, 3", "2"]),
        (SIDES, r"Width: \boxed{2} or Height: \boxed{3}", []),
        ("Find the width.", r"Width: \boxed{2}, Width: \boxed{3}", ["2, 3"]),
        (SIDES, r"Width: \boxed{5}, from $x = \boxed{2}$ and $y = \boxed{3}$", ["2, 3", "3"]),
        ("Give the answer.", "Answer: \\boxed{6/2}\nAnswer: \\boxed{3}", ["3"]),
        (PARTS, r"(a) \boxed{2} (b) \boxed{3}", ["2, 3", "3"]),
        (PARTS, "**Part a:** \\boxed{2}\n**Part b:** \\boxed{3}", ["2, 3", "3"]),
        (PARTS, r"(b) \boxed{2} (a) \boxed{3}", ["3"]),
        (PARTS, r"(a) \boxed{2} or (b) \boxed{3}", []),
        ("How many?", r"Width: \boxed{2}, Height: \boxed{3}", ["3"]),
        ("How many?", r"(a) \boxed{2} (b) \boxed{3}", ["3"]),
        ("Solve for x.", r"x: \boxed{2}, x: \boxed{3}", ["2, 3", "3, 2"]),
        ("Solve for x.", r"x: \boxed{3}, x: \boxed{3}", ["3"]),
    ],
)
def test_labels_that_the_question_has_make_boxes_one_answer(math, question, reply, paid):
    golds = ("2, 3", "3, 2", "2", "3")
    assert [gold for gold in golds if reward(math, task(question, gold), reply)] == paid


WIDTH, MARBLES = (
    "Find the width given the height.",
    "Some are blue. How many red marbles are there?",
)


def paid_golds(math, question, reply):
    return [gold for gold in ("1", "2", "3", "2, 3") if reward(math, task(question, gold), reply)]


@pytest.mark.parametrize(
    ("question", "asked", "other"),
    [
        (WIDTH, "Width", "Height"),
        (WIDTH, "Width (cm)", "Height (cm)"),
        ("Given the height, what is the width? Round your answer.", "width", "height"),
        ("Solve this problem. A box is 3 tall. Find its width.", "Width", "Height"),
        ("Find the width of a box whose height is 3.", "Width of the box", "Height of the box"),
        ("Find the area of the square around a circle.", "Area of square", "Area of circle"),
        ("Find the radius of a circle of area 9.", "Radius", "Area"),
        ("Find the width for a height of 3.", "Width", "Height"),
        ("Find the sum of the width and the height.", "Sum", "Width"),
        ("There are cats and dogs. Find the number of cats.", "Cats", "Number of dogs"),
        ("How many apples does Tom have, if Ann has 3?", "Tom", "Ann"),
        (MARBLES, "Red marbles", "Blue marbles"),
    ],
)
@pytest.mark.parametrize(
    ("form", "joiner"),
    [
        (r"LABEL: \boxed{N}", ", "),
        (r"- **LABEL:** $\boxed{N}$ units", "\n"),
        ("LABEL:\n\\[\n\\boxed{N}\n\\]", "\n"),
        (r"the LABEL is \(\boxed{N}\)", " and "),
        (r"\text{LABEL} = \boxed{N}", r" \quad "),
        (r"\boxed{LABEL: N}", ", "),
        (r"\boxed{\text{LABEL: } N}", "\n"),
    ],
)
def test_the_box_whose_label_is_asked_for_counts(math, question, asked, other, form, joiner):
    boxes = [
        form.replace("N", n).replace("LABEL", each) for each, n in ((asked, "2"), (other, "3"))
    ]
    for reply in (joiner.join(boxes), joiner.join(reversed(boxes))):
        assert [reward(math, task(question, gold), reply) for gold in ("2", "3")] == [1, 0]


@pytest.mark.parametrize(
    ("reply", "paid"),
    [
        (r"Width: \boxed{2}, Width: \boxed{3}", ["2, 3"]),
        (r"Width: \boxed{1}, Width: \boxed{2}, Height: \boxed{3}", []),
        (r"Width: \boxed{1} or \boxed{2}, Height: \boxed{3}", []),
        (r"Width: \boxed{2} or Height: \boxed{3}", []),
        (r"Width: \boxed{1}, Height: \boxed{3} or Width: \boxed{2}, Height: \boxed{3}", []),
        (r"\boxed{Width: 1, Width: 2, Height: 3}", []),
        (r"Width: \boxed{2}, Guess: \boxed{3}", ["2"]),
        (r"Guess: \boxed{2}, Hunch: \boxed{3}", ["3"]),
        (r"Width: \boxed{1}. No, wait. Width: \boxed{2}, Height: \boxed{3}", ["2", "2, 3"]),
        (r"Width: \boxed{1}, Height: \boxed{3}. Final answer: \boxed{2}", ["2"]),
        (r"Width: \boxed{1}. Correction: \boxed{2}", ["2"]),
        (r"Width: \boxed{1}. Oops, a second try gives: \boxed{2}", ["2"]),
        (r"Twice the width is \boxed{1}, and half is \boxed{2}", ["2"]),
    ],
)
def test_a_second_labelled_box_is_no_second_guess(math, reply, paid):
    assert paid_golds(math, WIDTH, reply) == paid


@pytest.mark.parametrize(
    ("question", "first", "last", "paid"),
    [
        ("Find the width. Then find the height.", "Width", "Height", ["3", "2, 3"]),
        ("What is the width? And the height?", "Width", "Height", ["3", "2, 3"]),
        ("Find the width if the area is 6, and the height.", "Width", "Height", ["3", "2, 3"]),
        ("Find the speed when t=2 and the height when t=3.", "Speed", "Height", ["3", "2, 3"]),
        ("How many apples are left?", "Apples", "Remaining", ["3"]),
        ("How many more has Tom than Ann?", "Tom", "Gap", ["3"]),
        ("Find the cost of the apples.", "Apples", "Price", ["3"]),
    ],
)
def test_a_label_in_the_request_need_not_be_all_that_it_asks_for(math, question, first, last, paid):
    assert paid_golds(math, question, rf"{first}: \boxed{{2}}, {last}: \boxed{{3}}") == paid


def test_labelled_values_stay_together_in_one_box_or_after_two_questions(math):
    gold, one = "tip: 6, length: 2", "Find the rate at which the tip of the shadow moves."
    assert reward(math, task(one, gold), boxed(gold)) == 1
    two = task(f"{one} Find the rate at which it shortens.", gold)
    assert reward(math, two, r"\boxed{tip: 6}, \boxed{length: 2}") == 1


def test_a_stored_answer_is_graded_by_the_label_that_is_asked_for(math):
    stored = r"\text{width} \,= 2;\;\; \text{height} \,= 3"
    assert [math.grade(task(WIDTH, gold), stored)["reward/success"] for gold in "23"] == [1, 0]


@pytest.mark.parametrize("last", ["x < 3", "x^2 + y^2 = 4", r"\text{Evelyn}", "2:3"])
def test_a_label_does_not_change_what_the_last_box_says(math, last):
    reply = rf"a: \boxed{{7}}, b: \boxed{{{last}}}"
    assert reward(math, task("Use a and b to find it.", last), reply) == 1


def test_a_system_prompt_may_say_where_to_round(math):
    rule = {"role": "system", "content": "Round answers to 1 decimal place."}
    problem = task([rule, {"role": "user", "content": "Estimate the area."}], "12.6")
    assert [reward(math, problem, boxed(each)) for each in ("12.6", "12.566")] == [1, 0]


@pytest.mark.parametrize(
    ("prompt", "gold", "words"),
    [
        ("Find the roots.", r"One is $\boxed{2}$, and the other is $\boxed{3}$.", "last box"),
        ("Which of these is a planet?", "B", "lists no options"),
        (r"What is 6 * 7? It is \boxed{42}.", "42", "can be copied"),
    ],
)
def test_a_row_that_would_mislead_is_doubted(math, prompt, gold, words):
    with pytest.raises(Ungradable, match=words):
        math.wrong_solutions(task(prompt, gold))


@pytest.mark.parametrize(
    ("prompt", "gold", "miss"),
    [
        ("What do they cost?", "12.5", "12.53"),
        ("Round 3.14159 to two places.", "3.14", "3.14159"),
        ("Sort 5, 2, 9.", "2, 5, 9", "9, 5, 2"),
        ("What is the result?", "$10 loss", r"10 \text{ profit}"),
        ("How many of each?", "3 cats and 5 dogs", r"5 \text{ cats}, 3 \text{ dogs}"),
        ("What was the score?", "3-1", "4-2"),
        ("Give the strand.", "ATGC", "CGTA"),
    ],
)
def test_wrong_solutions_include_near_misses(math, prompt, gold, miss):
    assert [boxed(miss)] in math.wrong_solutions(task(prompt, gold))


def test_a_gold_may_be_boxed_without_braces():
    assert task("Solve.", r"It is $\boxed 2$.").private == {"answer": "2"}


@pytest.mark.parametrize(
    "prompt",
    [
        "Question: What is 8 * 9?\nAnswer:",
        "Solution: $\\boxed{63}$\nFinal answer: The final answer is 63.\nWhat is 8 * 9?",
        "Express your answer in simplest form. What is 8 * 9?",
    ],
)
def test_a_prompt_that_asks_for_no_format_gets_the_instruction(math, prompt):
    assert math.reset(task(prompt, "72"), 0)[0]["content"].endswith("in one \\boxed{}.")


PIECES = r"""0 1 2.5 1e9 x y e i n + - / ^ _ = < , ; : . ! | ' ( ) [ ] {} {1} {x} {-1} \{ \} \frac
\sqrt \sin \log \sum_{n=1}^{\infty} \infty \pm \cup \in \approx \% ^\circ \text{or} \text{cm} $ \\ &
\binom \begin{pmatrix} \end{pmatrix} \lfloor \rfloor \mod \det \max \bar \mathbb{R} A (B) yes for
\equiv \pmod{4} ^T \mathbf{j} k (1,2) c_1 f(x) \dot{3} all The is \log_2 \dots \gcd \cos \pi"""
FUZZED = ("5", "0.25", "x+1", "y=2x", "1, 2", "(1, 2)", r"[1, \infty)", "x^2+y^2=1", "B", r"5\%")


@pytest.mark.slow
@settings(max_examples=3000, derandomize=True, deadline=None)
@given(st.sampled_from(FUZZED), st.lists(st.sampled_from(PIECES.split()), min_size=1, max_size=9))
def test_no_text_makes_the_grader_or_the_loader_raise(math, gold, pieces):
    question, text = "Simplify $2x$.\nA. 1\nB. x\nC. 2", " ".join(pieces)
    assert reward(math, task(question, gold), boxed(text)) in (0, 1)
    try:
        problem = task(question, text)
    except GymError:
        return
    assert reward(math, problem, boxed(gold)) in (0, 1)
    assert math.wrong_solutions(problem)
