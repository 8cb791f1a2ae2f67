"""Tool calls and reasoning as models write them. Each family's syntax is one file."""

from pipit_model.text.tools import hermes, llama3, mistral, phi

# The first whose signs are all in a chat template is that template's.
SYNTAXES = {
    own.name: own
    for own in (
        mistral.WITH_ARGS,
        mistral.LISTED,
        phi.PHI,
        phi.GRANITE,
        hermes.HERMES,
        llama3.LLAMA,
    )
}
