"""Options under the names that the app's forms give them."""

from dataclasses import replace

from bitkiln.records.advice import FLAGS, Option, Words

_FIELDS = {"source": "repo_id", "type": "quant_type", "push": "new_repo_id"}
_ONLY_IN_A_SHELL = ("trust_remote_code", "device")


def field_of(option: str) -> str:
    return _FIELDS.get(option, option)


class Arguments(Words):
    def noun(self, option: Option) -> str:
        return super().noun(replace(option, name=field_of(option.name)))

    def command(self, option: Option) -> str:
        if option.name == "out":
            return f"upload it instead, by giving {self.noun(Option('push'))}"
        if option.name in _ONLY_IN_A_SHELL:
            return f"run `bitkiln quantize` with {FLAGS.noun(option)}"
        return super().command(option)
