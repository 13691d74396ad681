"""Options under the names that the app's forms give them."""

from dataclasses import replace

from bitkiln.options import OPTIONS
from bitkiln.records.advice import FLAGS, Option, Words

_FIELDS = {"source": "repo_id"} | {name: row.api_name or name for name, row in OPTIONS.items()}

APP_ROWS = {_FIELDS[name]: row for name, row in OPTIONS.items() if row.in_app}


def field_of(option: str) -> str:
    return _FIELDS.get(option, option)


class Arguments(Words):
    def noun(self, option: Option) -> str:
        return super().noun(replace(option, name=field_of(option.name)))

    def command(self, option: Option) -> str:
        if option.name == "out":
            return f"upload it instead, by giving {self.noun(Option('push'))}"
        if option.name in OPTIONS and not OPTIONS[option.name].in_app:
            return f"run `bitkiln quantize` with {FLAGS.noun(option)}"
        return super().command(option)
