"""Fits a conversation to what the model's template can render."""

from dataclasses import replace

from tokenlane.pipeline.heavy_work import work_on
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import InputProcessor, InputStage, Options
from tokenlane.pipeline.request import InputRequest
from tokenlane.processors.formats.detection import tool_format_of
from tokenlane.processors.history.calls import fit_calls
from tokenlane.processors.history.images import fit_images
from tokenlane.processors.history.roles import fit_instructions, fit_turns, results_first
from tokenlane.processors.history.schemas import fit_tools
from tokenlane.processors.templates.model_templates import ModelTemplates
from tokenlane.processors.templates.profile import Profile


class AdaptHistory(InputProcessor):
    """Rewrites what the template would refuse, garble or drop."""

    stage = InputStage.MESSAGES
    chains = ("chat",)

    def __init__(self, options: Options, model: ModelInfo) -> None:
        super().__init__(options, model)
        self._templates = ModelTemplates(model)
        self._format = tool_format_of(model)

    def process(self, request: InputRequest) -> None:
        with work_on(request):
            self._adapt(request)

    def _adapt(self, request: InputRequest) -> None:
        chat = request.chat
        if (probed := self._templates.choose(chat)) is None:
            return
        profile = probed.profile
        if profile.calls_need_tools and not chat.tools:
            profile = replace(profile, renders_calls=False)
        messages = fit_calls(results_first(chat.messages), profile, self._format)
        messages = fit_images(fit_instructions(messages, profile), profile)
        chat.messages = fit_turns(messages, profile)
        chat.tools = chat.tools and fit_tools(chat.tools, profile)

    def notes(self) -> list[str]:
        return [note for probed in self._templates for note in self._describe(probed.profile)]

    def _describe(self, profile: Profile) -> list[str]:
        calls, name, key = profile.renders_calls, self._format.name, profile.reasoning_key
        adaptations = {
            "text goes in as parts: the template drops a string": profile.content_as_parts,
            "`developer` becomes `system`: the template does not know it": (
                "developer" not in profile.roles
            ),
            "the system message joins the first user message: the template has no such role": (
                profile.system == "never"
            ),
            "the system message joins the last user message when another follows that: the "
            "template would drop it": profile.system == "before_user",
            "later system messages become user turns: the template moves, drops or refuses them": (
                "system" not in profile.late_roles
            ),
            "a conversation with no user gets an empty user turn: the template needs one": (
                profile.needs_user
            ),
            "turns of one role are joined: the template demands alternation": profile.alternates,
            "an empty assistant turn becomes a space: the template refuses it": (
                not profile.takes_empty_turns
            ),
            f"past calls are written into the turn as {name}: the template drops them": not calls,
            "arguments go in as an object: the template garbles or refuses a string": (
                calls and profile.arguments == "object"
            ),
            "arguments go in as a string: the template garbles or refuses an object": (
                profile.arguments == "string"
            ),
            f"no content beside calls goes in as {profile.no_content}: the template makes a turn "
            "of an empty string": profile.no_content != "empty",
            "text beside calls is moved or written with them: the template drops it": (
                not profile.text_beside_calls
            ),
            "text beside calls joins the reasoning: the template refuses both": (
                not profile.reasoning_beside_text
            ),
            "parallel calls become one turn each: the template takes only one": (
                not profile.parallel_calls
            ),
            "call ids become nine characters: the format demands it": (
                profile.short_ids or self._format.short_ids
            ),
            f"call ids become `{self._format.history_id}`: the model imitates them": (
                self._format.history_id is not None
            ),
            "tool results become user messages: the template drops or refuses them": (
                not profile.renders_results
            ),
            "tools get an empty description if they have none: the template needs one": (
                profile.needs_tool_descriptions
            ),
            "references in tools' schemas are written out: the template does not follow them": (
                not profile.follows_references
            ),
            "unions of objects in tools' schemas are merged: the template would lose their keys": (
                bool(profile.lost_unions or profile.lost_inner_unions)
            ),
            "a turn without reasoning gets an empty one: the template needs it": (
                profile.needs_reasoning
            ),
            f"past reasoning goes in as {key}: that is what the template reads": key is not None,
        }
        return [note for note, applies in adaptations.items() if applies]
