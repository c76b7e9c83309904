"""The routes of OpenAI's API."""

from rollout.server.compat.openai.chat import ChatBody, chat_completions
from rollout.server.compat.openai.completions import CompletionBody, completions
from rollout.server.compat.openai.models import get_model, list_models
from rollout.server.compat.openai.responses import ResponsesBody, create_response
from rollout.server.route import Route

ROUTES = [
    Route("POST", "/v1/completions", completions, "api", CompletionBody, generates=True),
    Route("POST", "/v1/chat/completions", chat_completions, "api", ChatBody, generates=True),
    Route("POST", "/v1/responses", create_response, "api", ResponsesBody, generates=True),
    Route("GET", "/v1/models", list_models, "api"),
    Route("GET", "/v1/models/{name:.+}", get_model, "api"),
]
