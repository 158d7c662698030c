use std::fs;

use serde_json::{from_value, json};

use super::*;

const VLLM: &str = include_str!("../../../../../charts/warmset/files/runtimes/vllm.yaml");

/// The chart's choice for a folder with these files, as `TOOLS REASONING`.
fn chosen(files: &[(&str, String)], own: &Value) -> String {
    let mut spec: Value = serde_yaml::from_str(VLLM).unwrap();
    spec["image"] = json!("any");
    let serving = from_value(json!({"name": "vllm", "spec": spec, "parsers": own})).unwrap();
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let Parsers { tools, reasoning } = choose(&serving, folder.path());
    [tools, reasoning]
        .map(|it| it.unwrap_or("-".into()))
        .join(" ")
}

#[test]
fn the_charts_rules_tell_the_members_of_a_family_apart() {
    let hybrid = "enable_thinking is defined and enable_thinking is false";
    let opt_in = "enable_thinking is defined and enable_thinking is true";
    for (model_type, template, expected) in [
        ("qwen2", "tools <tool_call>".to_owned(), "hermes -"),
        ("qwen3", "tools <tool_call> <think>".into(), "hermes -"),
        (
            "qwen3",
            format!("tools <tool_call> {hybrid}"),
            "hermes qwen3",
        ),
        (
            "qwen3_moe",
            r"tools <tool_call> assistant\n<think>\n'".into(),
            "hermes qwen3",
        ),
        (
            "qwen3_5",
            format!("tools <tool_call> <parameter= {hybrid}"),
            "qwen3_coder qwen3",
        ),
        (
            "qwen3_5",
            format!("tools <tool_call> <parameter= {opt_in}"),
            "qwen3_coder -",
        ),
        (
            "llama",
            "tools <|start_header_id|>ipython".into(),
            "llama3_json -",
        ),
        ("llama", "<|im_start|>".into(), "- -"),
        ("mistral", "tools [INST]".into(), "- -"),
        ("granitemoe", "tools <|tool_call|>".into(), "granite -"),
        (
            "glm4_moe",
            "tools <tool_call> <arg_key>".into(),
            "glm47 glm47",
        ),
        (
            "qwen2",
            r"<｜tool▁calls▁begin｜> <｜Assistant｜><think>\n".into(),
            "- deepseek_r1",
        ),
        ("deepseek_v3", "<｜tool▁calls▁begin｜>".into(), "- -"),
        (
            "deepseek_v3",
            "tools <｜tool▁calls▁begin｜>".into(),
            "deepseek_v3 -",
        ),
    ] {
        let config = json!({"model_type": model_type}).to_string();
        let files = [(CONFIG_FILE, config), (TEMPLATE_FILE, template)];
        assert_eq!(chosen(&files, &json!({})), expected, "{files:?}");
    }
}

#[test]
fn the_family_is_found_wherever_it_is_stored_and_the_job_has_the_last_word() {
    let config = json!({"model_type": "other", "llm_config": {"model_type": "glm4_moe"}});
    let text = "tools <arg_key>";
    let named =
        json!([{"name": "default", "template": ""}, {"name": "tool_use", "template": text}]);
    for (name, template) in [
        ("chat_template.json", json!(text)),
        (TOKENIZER_CONFIG_FILE, json!(text)),
        (TOKENIZER_CONFIG_FILE, named),
    ] {
        let template = json!({"chat_template": template}).to_string();
        let files = [(CONFIG_FILE, config.to_string()), (name, template)];
        assert_eq!(chosen(&files, &json!({})), "glm47 glm47");
        assert_eq!(chosen(&files, &json!({"tools": "own"})), "own glm47");
        assert_eq!(chosen(&files, &json!({"reasoning": "none"})), "glm47 -");
    }
    assert_eq!(chosen(&[(CONFIG_FILE, "[".into())], &json!({})), "- -");
}
