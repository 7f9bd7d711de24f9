"""Adds a family from outside the package: Mixtral, from a Hugging Face folder.

python examples/mixtral_adapter.py FOLDER
"""

import sys

import anyio

import moe_sdk
from moe_sdk import ir


def linear(name: str) -> ir.Linear:
    return ir.Linear(ir.Weight(f"{name}.weight"))


class Mixtral:
    architectures = ("mixtral",)

    def describe(self, config: ir.Config) -> ir.ModelIR:
        # Refuse whatever would change the maths and is not handled below.
        config.require("hidden_act", "silu")
        config.require("quantization_config")
        config.require("rope_scaling")
        rope_settings = config.section("rope_parameters")
        rope_settings.require("rope_type", "default")

        hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
        head_size = config.count("head_dim", hidden_size // heads, most=1024)
        theta = rope_settings.number("rope_theta", config.number("rope_theta", 1e6))
        frequencies = [theta ** (-index / head_size) for index in range(0, head_size, 2)]

        def norm(name: str) -> ir.Norm:
            return ir.Norm(
                weight=ir.Weight(f"{name}.weight"), epsilon=config.number("rms_norm_eps")
            )

        def attention(name: str) -> ir.Attention:
            return ir.Attention(
                query=linear(f"{name}.q_proj"),
                key=linear(f"{name}.k_proj"),
                value=linear(f"{name}.v_proj"),
                output=linear(f"{name}.o_proj"),
                heads=heads,
                kv_heads=config.count("num_key_value_heads"),
                head_size=head_size,
                scale=head_size**-0.5,
                rope=ir.Rope(frequencies=frequencies, pairing="half"),
                window=config.count("sliding_window") if "sliding_window" in config else None,
            )

        def mixture(name: str) -> ir.Mixture:
            experts = [
                ir.FeedForward(
                    gate=linear(f"{name}.experts.{number}.w1"),
                    up=linear(f"{name}.experts.{number}.w3"),
                    down=linear(f"{name}.experts.{number}.w2"),
                    width=config.count("intermediate_size"),
                )
                for number in range(config.count("num_local_experts", most=1024))
            ]
            top_k = config.count("num_experts_per_tok")
            return ir.Mixture(router=linear(f"{name}.gate"), experts=experts, top_k=top_k)

        layers = [
            ir.Layer(
                mixer_input=norm(f"model.layers.{number}.input_layernorm"),
                mixer=attention(f"model.layers.{number}.self_attn"),
                feed_forward_input=norm(f"model.layers.{number}.post_attention_layernorm"),
                feed_forward=mixture(f"model.layers.{number}.block_sparse_moe"),
            )
            for number in range(config.count("num_hidden_layers", most=1024))
        ]
        return ir.ModelIR(
            family="Mixtral",
            vocabulary_size=config.count("vocab_size"),
            hidden_size=hidden_size,
            context_length=config.count("max_position_embeddings"),
            embedding=ir.Weight("model.embed_tokens.weight"),
            layers=layers,
            head_input=norm("model.norm"),
            head=ir.Weight("lm_head.weight"),
        )


async def main(source: str) -> None:
    async with moe_sdk.load(source, adapter=Mixtral()) as model:
        print(model.plan)
        async for token in model.session().stream("Why is the sky blue?", max_tokens=60):
            print(token.text, end="", flush=True)
        print()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    anyio.run(main, sys.argv[1])
