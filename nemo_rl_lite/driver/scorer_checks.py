"""The checks of a teacher and of a reward model that need the tokenizers."""

from collections.abc import Iterator

from nemo_rl_lite.config.scorer import REWARD_MODEL, TEACHER
from nemo_rl_lite.data.cache.store import Cache
from nemo_rl_lite.data.prepare import PreparedData
from nemo_rl_lite.data.tokenization.conversations import ConversationEncoder
from nemo_rl_lite.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from nemo_rl_lite.errors import ConfigIssue, SettingsError, UserError
from nemo_rl_lite.planning.plan import Plan

TRIAL_REPLY = [{"role": "assistant", "content": "The answer is 42."}]
SAME_VOCABULARY = "name a teacher with the student's tokenizer, such as a larger model of its series"


def check_teacher(plan: Plan, student: Tokenizer) -> list[str]:
    """Refuses a teacher to which the student's ids mean something else. Returns warnings."""
    teacher = plan.scorers.get(TEACHER)
    if not teacher:
        return []
    tokenizer = load_tokenizer(teacher.settings.policy.tokenizer, teacher.model_name, Cache(teacher.settings.data))
    limit = min(student.vocab_size, plan.model.vocab_size)  # rows beyond it are padding, and are never sampled
    ours = {index: token for token, index in student.backend.get_vocab().items() if index < limit}
    theirs = {index: token for token, index in tokenizer.backend.get_vocab().items()}
    differing = sorted(index for index, token in ours.items() if theirs.get(index) != token)
    rule = None
    if differing:
        index = differing[0]
        meaning = repr(theirs[index]) if index in theirs else "no token"
        rule = (
            f"Its vocabulary differs from the student's in {len(differing):,} of {len(ours):,} tokens: "
            f"id {index} is {ours[index]!r} to the student, and {meaning} to the teacher."
        )
    elif teacher.model.vocab_size < limit:
        rule = f"It has {teacher.model.vocab_size:,} rows of embeddings, and the student samples from {limit:,} tokens."
    if rule:
        raise SettingsError([ConfigIssue(f"{TEACHER}.model_name", teacher.model_name, rule, SAME_VOCABULARY)])
    return list(_teacher_warnings(student, tokenizer, [theirs[index] for index in sorted(theirs.keys() - ours.keys())]))


def _teacher_warnings(student: Tokenizer, teacher: Tokenizer, further_tokens: list[str]) -> Iterator[str]:
    if further_tokens:
        yield (
            f"the teacher has {len(further_tokens):,} tokens that the student lacks, such as {further_tokens[0]!r}, "
            "and its distribution is taken without them"
        )
    if teacher.stop_token_ids and student.stop_token_ids.isdisjoint(teacher.stop_token_ids):
        yield "the teacher ends its replies with other tokens than the student, which may so unlearn to stop"


def check_reward_model(plan: Plan, data: PreparedData) -> list[str]:
    """Encodes the shortest prompt with a made-up reply. Returns notes on how the reward model reads conversations."""
    if REWARD_MODEL not in plan.scorers:
        return []
    encoder = ConversationEncoder(plan.scorers[REWARD_MODEL])
    try:
        encoder.encode(data.train.prompt(int(data.train.lengths.argmin())), TRIAL_REPLY)
    except UserError as error:
        advice = str(error).replace("policy.tokenizer.", f"{REWARD_MODEL}.tokenizer.")
        raise UserError(f"The reward model cannot read even the shortest prompt with a short reply. {advice}") from None
    return encoder.notes
