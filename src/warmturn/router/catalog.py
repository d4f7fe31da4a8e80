"""The models behind a router: which one each replica serves, and which one a request names."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from warmturn.chat.template import read_template
from warmturn.errors import RequestError, SetupError
from warmturn.observe.journal import Journal
from warmturn.router.identity import ReplicaIdentity
from warmturn.router.options import RouterOptions
from warmturn.router.prompts import PromptReader
from warmturn.router.replica import Replica
from warmturn.router.routed_model import RoutedModel
from warmturn.workload.tracing import Tracer, check_writable

log = logging.getLogger(__name__)

_MOST_ABSENT = 4  # The most models that are remembered after losing their last replica.
_NAMELESS = "it does not say which model it serves, and the router has several: see --replica-key"


class ModelCatalog:
    """The router's models, in the order in which they first had a replica.

    The first exists before any replica has answered. It takes requests that name no model, and has
    the file of `--trace-log`.
    """

    def __init__(self, options: RouterOptions, journal: Journal):
        self._options = options
        self._journal = journal
        self._numbers = count(1)
        # These are loaded now, so that a wrong option stops the router from starting.
        self._given = {
            name: self._reader(options.model_for.get(name), options.chat_template_for.get(name))
            for name in {*options.model_for, *options.chat_template_for}
        }
        self._models = [self._new(self._reader(options.model, options.chat_template))]
        self._spare: PromptReader | None = None  # That of `--model`, if the first has its own.
        if options.trace_log is not None:
            check_writable(options.trace_log)
            self._models[0].recorder.tracer = Tracer(options.trace_log, None)

    def __iter__(self) -> Iterator[RoutedModel]:
        return iter(list(self._models))

    @property
    def served(self) -> list[RoutedModel]:
        """The models that have replicas, or else the first."""
        return [each for each in self._models if each.is_served] or self._models[:1]

    def for_request(self, name: str | None) -> RoutedModel:
        """The model that a request with that name is for. Without a name, it is the first.

        The replicas of a router's only model judge an unknown name, since some answer to any.
        """
        served = self.served
        if not name:
            return served[0]
        found = [each for each in served if each.name == name and each.identity.names]
        found += (each for each in served if name in each.names)
        # The clients of a model that has lost its replicas must not get another's answers.
        if not any(name in each.identity.names for each in self._models):
            found += (m for m in served if any(r.identity.any_name for r in m.replicas))
            found += served if len(served) == 1 else []
        if found:
            return found[0]
        listed = ", ".join(repr(name) for each in served for name in each.names)
        message = f"the model {name[:200]!r} is not served here; the models are {listed}"
        raise RequestError(message, code="model_not_found", param="model")

    def warn_of_unknown_names(self) -> None:
        """Reports each option for a model that no replica has named, since it may be misspelt."""
        known = {name for each in self._models for name in each.names}
        for name in sorted(self._given.keys() - known) if known else ():
            option = "--model-for" if name in self._options.model_for else "--chat-template-for"
            log.warning("%s names %r, which no replica serves so far", option, name)

    def for_replica(self, replica: Replica) -> RoutedModel | None:
        """A replica's model, once it has answered. A prefill worker's is the one of its name."""
        if replica.role == "prefill":
            return self.for_identity(replica.identity)
        return next((each for each in self._models if replica in each.replicas), None)

    def for_identity(self, identity: ReplicaIdentity) -> RoutedModel | None:
        """The model whose name a server has."""
        return next((each for each in self._models if each.identity.is_named_like(identity)), None)

    def admit(self, replica: Replica) -> None:
        """Files a replica under the model that it has named. Raises `SetupError` if it differs from
        the replicas that are there. One that is down still counts, or else a fault would hand the
        clients to the wrong model."""
        own = replica.identity
        previous = next((each for each in self._models if replica in each.replicas), None)
        if replica.role == "prefill":
            self.forget(replica)
            return
        if not own.names and len(self.served) > 1:
            raise SetupError(_NAMELESS)
        model = (self.for_identity(own) or self._add(own)) if own.names else self.served[0]
        if model is not previous:
            replica.first_root = own.root
            model.replicas.append(replica)
            if previous:
                previous.replicas.remove(replica)
                self._drop_if_empty(previous)
        if len(self.served) > 1:
            for nameless in [r for m in self._models for r in m.replicas if not r.identity.names]:
                nameless.fail(_NAMELESS)
        self._refuse_or_switch_model(model, replica)

    def forget(self, replica: Replica) -> None:
        """Call when a replica has been removed."""
        for model in self._models:
            model.replicas = [each for each in model.replicas if each is not replica]
        absent = [each for each in self._models[1:] if not each.replicas]
        for model in absent[:-_MOST_ABSENT]:
            self._models.remove(model)

    def _refuse_or_switch_model(self, model: RoutedModel, replica: Replica) -> None:
        """Refuses a replica that differs from its model, unless no other serves that any more."""
        own = replica.identity
        replica.first_root = replica.first_root or own.root
        if difference := model.difference(replica):
            others = [r for r in model.replicas if r.identity.names and not r.is_draining]
            if not all(map(model.difference, others)):
                raise SetupError(difference)
            log.warning("The replicas now serve another model as %r", model.name)
            model.identity = own
            for each in model.replicas:
                each.first_root = each.identity.root
            model.reader.forget_model()
            model.recorder.reset()
        digest = model.identity.model_digest or own.model_digest
        model.identity = replace(model.identity, model_digest=digest)

    def _add(self, identity: ReplicaIdentity) -> RoutedModel:
        """Makes the model of a name that is new."""
        model = self._models[0]
        if model.identity.names:
            model = self._new(self._reader(None, None))
            self._models.append(model)
        model.identity = identity
        self._choose_reader(model)
        first = self._models[0]
        if model is not first and not any(each.is_served for each in self._models):
            self._replace_first(first, model)
        elif model is not first and self._options.trace_log is not None:
            model.trace_beside(self._options.trace_log)
        log.info("Serving the model %r", model.name)
        return model

    def _choose_reader(self, model: RoutedModel) -> None:
        """Gives `--model` and `--chat-template` to the first model that has no options of its own,
        since replicas that start together answer in any order."""
        given = [self._given[name] for name in model.identity.names if name in self._given]
        if given:
            if model is self._models[0]:
                self._spare = model.reader
            model.reader = given[0]
        elif self._spare:
            model.reader = self._spare
            self._spare = None

    def _drop_if_empty(self, model: RoutedModel) -> None:
        """Drops a model whose replicas have all restarted with another."""
        if model not in self._models or any(each.identity.names for each in model.replicas):
            return
        log.warning("No replica serves the model %r any more", model.name)
        others = [each for each in self.served if each is not model]
        if model is self._models[0] and len(others) == 1:
            self._replace_first(model, others[0])
        else:
            self._models.remove(model)

    def _replace_first(self, first: RoutedModel, model: RoutedModel) -> None:
        """Puts the router's only model in the place of its first, with `--model` and the trace."""
        model.reader.inherit_tokenizer(first.reader)
        model.replicas += (each for each in first.replicas if not each.identity.names)
        model.recorder.tracer = first.recorder.tracer
        model.recorder.reset()
        self._models = [model, *(each for each in self._models[1:] if each is not model)]

    def _new(self, reader: PromptReader) -> RoutedModel:
        return RoutedModel(self._options, reader, self._journal, self._numbers)

    def _reader(self, model: str | None, template: str | None) -> PromptReader:
        if template is not None:  # A replica's tokenizer may come much later.
            read_template(template)
        return PromptReader(self._options.access, model, template, self._options.table_bytes)
