//! The rules for an `InferenceRuntime`, and for the fields of a job that depend on one.

use warmset_core::Placeholder;

use super::schema::{DNS_LABEL, MAX_NAME_CHARS, Schema};

const MAX_ARGUMENTS: usize = 256;
const MAX_VARIABLES: usize = 128;
const MAX_TEXT_CHARS: usize = 2048;
const MAX_PATTERNS: usize = 32;
const MAX_PATTERN_CHARS: usize = 200;
const MAX_CONCURRENCY: u32 = 4096;
const WEEK_SECONDS: u32 = 7 * 24 * 3600;
const MAX_PARSER_RULES: usize = 128;
const MAX_MODEL_TYPES: usize = 64;
const MAX_WORD_CHARS: usize = 64;
const NAMES_BUILTIN: &str = "(has(self.runtime) && self.runtime == 'builtin')";
const NAMES_EXTERNAL: &str = "(has(self.runtime) && self.runtime != 'builtin')";
const IS_WIDE: &str = "(has(self.gpusPerWorker) && self.gpusPerWorker > 1)";
const MAKES_FILES: &str =
    "(has(self.workload) && self.workload in ['ImageGeneration', 'VideoGeneration'])";

pub fn runtime(schema: &mut Schema) {
    schema.rule(
        "self.metadata.name != 'builtin'",
        "the name builtin stands for the built-in engine: choose another",
    );
    schema.at("spec.image").set("maxLength", 512).rule(
        r"self.matches(r'^\S+$')",
        "write the image as for a pod, such as example.com/server:1.0",
    );
    (schema.at("spec.imagePullPolicy")).set("enum", vec!["IfNotPresent", "Always", "Never"]);
    command(schema);
    parser_rules(&mut schema.at("spec.parsers"));
    (schema.at("spec.workloads")).set("maxItems", 16).rule(
        "size(self) > 0",
        "list the workloads that it serves, such as LlmInference",
    );
    for (field, example) in [
        ("readinessPath", "/health"),
        ("sleep.path", "/sleep"),
        ("sleep.wakePath", "/wake_up"),
    ] {
        (schema.at(&format!("spec.{field}")))
            .set("maxLength", MAX_TEXT_CHARS)
            .rule(
                "self.matches('^/[!-~]*$')",
                format!("write {field} as a path with no space, such as {example}"),
            );
    }
    for field in ["memory", "sharedMemory"] {
        let fix = format!("write {field} as a number above 0 and a unit, such as 2Gi");
        schema.at(&format!("spec.{field}")).quantity(fix);
    }
    for field in ["oomPatterns", "unsupportedFields", "mediaHosts"] {
        (schema.at(&format!("spec.{field}")))
            .set("maxItems", MAX_PATTERNS)
            .items()
            .set("minLength", 1)
            .set("maxLength", MAX_PATTERN_CHARS);
    }
    schema.at("spec.mediaHosts").items().rule(
        format!("self.matches('^{DNS_LABEL}([.]{DNS_LABEL})*$')"),
        "write each of mediaHosts as a whole host name in lower case or an IPv4 address, with no \
         scheme, port or wildcard, such as images.example.com",
    );
    (schema.at("spec.roleAliases"))
        .set("maxProperties", MAX_PATTERNS)
        .values()
        .set("minLength", 1)
        .set("maxLength", MAX_PATTERN_CHARS);
    for (field, min, max) in [
        ("concurrency", 1, MAX_CONCURRENCY),
        ("startSeconds", 1, WEEK_SECONDS),
        ("hangSeconds", 1, WEEK_SECONDS),
        ("requestSeconds", 1, WEEK_SECONDS),
        ("footprint.weightsPercent", 1, 1000),
        ("footprint.overheadMiB", 0, 1 << 20),
        ("hostMemory.baseMiB", 0, 1 << 20),
        ("hostMemory.perGpuMiB", 0, 1 << 20),
        ("hostMemory.weightsPercent", 0, 1000),
    ] {
        schema.between(field, min, max, ", or leave it out");
    }
}

fn parser_rules(rules: &mut Schema) {
    let mut rule = rules.set("maxItems", MAX_PARSER_RULES).items();
    parsers(&mut rule);
    (rule.at("modelTypes").set("maxItems", MAX_MODEL_TYPES))
        .items()
        .set("minLength", 1)
        .set("maxLength", MAX_WORD_CHARS);
    (rule.at("templateContains"))
        .set("minLength", 1)
        .set("maxLength", MAX_PATTERN_CHARS);
}

/// A parser's name goes in a command, where it must not be read as an option.
fn parsers(parsers: &mut Schema) {
    parsers.rule(
        "has(self.tools) || has(self.reasoning)",
        "name a parser in tools or in reasoning",
    );
    for (field, example) in [("tools", "hermes"), ("reasoning", "qwen3")] {
        parsers.at(field).set("maxLength", MAX_WORD_CHARS).rule(
            "self.matches('^[A-Za-z0-9][-_.A-Za-z0-9]*$')",
            format!(
                "write a parser's name, such as {example}, or none. It begins with a letter or a \
                 digit, and may also have '-', '_' and '.'"
            ),
        );
    }
}

fn command(schema: &mut Schema) {
    let mut command = schema.at("spec.command");
    command.set("maxItems", MAX_ARGUMENTS).rule(
        "size(self) > 0 && size(self[0]) > 0 && !self[0].contains('$(')",
        "begin the command with the server's program, with no placeholder in it",
    );
    argument(&mut command.items());
    argument(&mut (schema.at("spec.env").set("maxProperties", MAX_VARIABLES)).values());
    for needed in [Placeholder::Port, Placeholder::ModelPath] {
        schema.at("spec").rule(
            format!(
                "self.command.exists(text, text.contains('{needed}')) || \
                 (has(self.env) && self.env.exists(name, self.env[name].contains('{needed}')))"
            ),
            format!("the server must be told {needed}: put that in its command or its env"),
        );
    }
}

/// One rule for all the placeholders would be past the API server's limit on a rule's cost.
fn argument(text: &mut Schema) {
    let names: Vec<_> = Placeholder::ALL.iter().map(|one| one.name()).collect();
    let fix = format!("the placeholders are $({})", names.join("), $("));
    let (early, late): (Vec<_>, Vec<_>) = names.into_iter().partition(|&name| name < "m");
    text.set("maxLength", MAX_TEXT_CHARS);
    for (initials, known) in [("a-l", early), ("m-zA-Z0-9_", late)] {
        let count = |name: &str| format!(r"self.findAll(r'\$\((if:)?({name})\)').size()");
        let [all, known] = [format!(r"[{initials}]\w*"), known.join("|")].map(|it| count(&it));
        text.rule(format!("{all} == {known}"), &fix);
    }
}

pub fn job(schema: &mut Schema) {
    schema.at("spec.runtime").object_name(
        "set runtime to builtin or the name of an InferenceRuntime, or leave it out to have one chosen",
    );
    parsers(&mut schema.at("spec.model.parsers"));
    (schema.at("spec"))
        .rule(
            format!("!{IS_WIDE} || !({NAMES_BUILTIN} || has(self.model.blend))"),
            "the built-in engine, which alone runs a blend, uses one GPU: remove gpusPerWorker, or use an external runtime",
        )
        .rule(
            format!("!has(self.model.parsers) || !({NAMES_BUILTIN} || has(self.model.blend))"),
            "the built-in engine, which alone runs a blend, has no parsers: remove model.parsers, or use an external runtime",
        )
        .rule(
            "!has(self.model.parsers) || !has(self.workload) || self.workload == 'LlmInference'",
            "parsers apply only to text generation: remove model.parsers",
        )
        .rule(
            format!("{NAMES_EXTERNAL} || !{MAKES_FILES}"),
            "the built-in engine makes no images or video: set runtime to an InferenceRuntime that does",
        )
        .rule(
            format!("has(self.input.uri) || !{MAKES_FILES}"),
            "images and videos are written beside an output file: use input.uri and output.uri",
        )
        .rule(
            format!("!has(self.parameters) || !{MAKES_FILES}"),
            "parameters apply only to text generation: remove them, and put size and seed in each line of the input",
        )
        .rule(
            format!("!{NAMES_EXTERNAL} || !has(self.model.blend)"),
            "only the built-in engine runs a blend: merge it into the model, or remove runtime",
        )
        .rule(
            format!("{NAMES_EXTERNAL} || !has(self.placement) || !has(self.placement.components)"),
            "only an external runtime places components: set runtime, or remove placement.components",
        );
    for component in ["textEncoder", "transformer", "vae"] {
        // The API server's message for an enum could not explain this.
        (schema.at(&format!("spec.placement.components.{component}")))
            .unset("enum")
            .set("maxLength", 2 * MAX_NAME_CHARS)
            .rule(
                "self in ['Auto', 'Cpu', 'Gpu']",
                "write Auto, Cpu or Gpu. A job's components share one GPU, so none can name its own: \
                 choose that one with placement.gpus",
            );
    }
}
