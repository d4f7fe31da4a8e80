"""A worker extension that writes to the weights, as a trainer's does."""


class Editor:
    def scale_a_norm(self):
        self.get_model().model.layers[0].input_layernorm.weight.data.mul_(2)
