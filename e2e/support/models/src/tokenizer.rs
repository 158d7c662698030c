//! A byte-level tokenizer with no merges: token `n` is byte `n`, then two special tokens.

use serde_json::{Map, Value, json};

pub(crate) const START: usize = 256;
pub(crate) const END: usize = 257;
pub(crate) const TOKENS: usize = 258;

const TEMPLATE: &str = "{% for message in messages %}<|start|>{{ message.role }}\n\
    {{ message.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}";

pub(crate) fn tokenizer() -> Value {
    // Byte-level vocabularies write an unprintable byte as the next free letter from U+0100.
    let mut stand_ins = '\u{100}'..;
    let vocab: Map<String, Value> = (0..=u8::MAX)
        .filter_map(|byte| {
            let letter = match byte {
                b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff => char::from(byte),
                _ => stand_ins.next()?,
            };
            Some((letter.to_string(), byte.into()))
        })
        .collect();
    let special = |id: usize, content: &str| {
        json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
    json!({
        "version": "1.0",
        "added_tokens": [special(START, "<|start|>"), special(END, "<|end|>")],
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}

pub(crate) fn config() -> Value {
    json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|start|>",
        "eos_token": "<|end|>",
        "chat_template": TEMPLATE,
    })
}

/// The same, and it puts each text between the two special tokens, as an encoder's does.
pub(crate) fn enclosing_tokenizer() -> Value {
    let mut tokenizer = tokenizer();
    tokenizer["post_processor"] =
        json!({"type": "BertProcessing", "cls": ["<|start|>", START], "sep": ["<|end|>", END]});
    tokenizer
}
