//! The requests of a timed batch.

use std::fmt::Write;

use serde_json::json;

pub fn input(requests: u32) -> String {
    (0..requests).fold(String::new(), |mut input, index| {
        let tokens = 16 + index * 37 % 97;
        let body =
            json!({"prompt": format!("{index:08}"), "max_tokens": tokens, "ignore_eos": true});
        let line = json!({"custom_id": index.to_string(), "url": "/v1/completions", "body": body});
        writeln!(input, "{line}").ok();
        input
    })
}
