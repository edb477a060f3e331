"""A multi-token prediction block: from a token and the model's last hidden state before it, the next token.

The block attends to the whole sequence, so every step of the model also stores the block's keys and values.
The rest of it runs only for a guess, and each further guess starts from the block's own hidden state.
"""

from dataclasses import dataclass, replace

from rowloom.runtime.nn.graph import Graph, Node, Value


@dataclass(frozen=True)
class PredictionHead:
    delay: Node  # gives each token the hidden state of the one before, and logs its own
    store: Node  # writes the block's keys and values
    hidden: Value
    logits: Value

    @property
    def hidden_before(self) -> Value:
        return self.delay.results[0]

    def graph_for_guesses(self) -> Graph:
        """The model's graph, with the hidden state as an input."""
        graph = self.hidden.graph
        nodes = [node for node in graph.nodes if node is not self.delay]
        return replace(graph, nodes=nodes, inputs=[*graph.inputs, self.hidden_before.buffer])
