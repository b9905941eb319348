"""The two steps for arguments that the config fixes, one on each side of the check of the model's own."""

from typing import Any

from gateway.config.variables import fill
from gateway.metatools.arguments import checked
from gateway.protocol.errors import Refused
from gateway.routing.call import Call, Step, Target
from gateway.upstreams.filling import value_for


class DropFixedArguments(Step):
    """Removes the model's attempt at a fixed argument, and the value that an earlier pass has put there."""

    refusal = "invalid_arguments"

    def applies(self, call: Call, target: Target) -> bool:
        return bool(target.tool and target.tool.fixed)

    async def run(self, call: Call, target: Target) -> None:
        assert target.tool
        # Some servers, such as those written in Go, match names whatever their case.
        fixed = {name.casefold() for name in target.tool.fixed}
        written = call.arguments.items()
        call.params["arguments"] = {name: value for name, value in written if name.casefold() not in fixed}


class AddFixedArguments(DropFixedArguments):
    """Adds the fixed arguments, with this caller's values, in the types that the tool's schema asks for."""

    refusal = "fixed_arguments"

    async def run(self, call: Call, target: Target) -> None:
        tool, context, state_dir = target.tool, call.caller.context, target.view.config.server.state_dir
        assert tool
        assert tool.fixed_part

        def filled(value: Any) -> Any:
            if type(value) is dict:
                return {name: filled(each) for name, each in value.items()}
            if type(value) is list:
                return list(map(filled, value))
            return value and fill(value, lambda blank: value_for(blank, context, state_dir))

        try:
            values = filled(tool.fixed)
        except Refused as error:
            raise Refused(f"Tool [{tool.name}] was not run. {error.message}") from None
        try:
            call.params["arguments"] = call.arguments | checked(tool.fixed_part, values)
        except Refused:  # Its message quotes the values, which the model is not meant to see.
            problem = "the `arguments` that the gateway's config fixes do not fit its schema"
            raise Refused(f"Tool [{tool.name}] was not run: {problem}.") from None
