//! New revisions of a resident model, and blends.

use std::fs;

use warmset_core::{Blend, Reason, Report, Start, Tier, Work};
use warmset_test_models::{SeededLlama, Shape};

use crate::plugin::{start_on_cpu, work};
use crate::residency::sandbox_with;
use crate::sandbox::{Sandbox, TINY, cut_in_half, read_json_lines};
use crate::stored_models::{ON_PVC, date, revision, save, start_with_pvcs};
use crate::tasks::{Job, assert_fails, requests};

fn ask() -> Work {
    work(ON_PVC, &["hi"])
}

fn blend(other: &str, alpha: &str) -> Work {
    let blend = Blend {
        uri: other.parse().unwrap(),
        alpha: alpha.parse().unwrap(),
    };
    Work {
        blend: Some(blend),
        ..work(TINY, &["hi"])
    }
}

/// The same task for a job that began with `first`'s revisions.
fn resumed(first: &Report) -> Work {
    Work {
        revisions: Some(first.model.as_ref().unwrap().revisions()),
        ..ask()
    }
}

#[test]
fn a_new_revision_takes_the_place_of_the_old_if_it_has_the_same_shapes() {
    let sandbox = sandbox_with(&["one", "two"], Shape::TINY);
    let folder = sandbox.path("pvcs/data/model");
    save(&folder, 1);
    let (_worker, mut plugin) = start_with_pvcs(&sandbox);
    assert!(!plugin.succeed(ask()).in_place);
    save(&folder, 2);
    let second = plugin.succeed(ask());
    assert_eq!((second.in_place, second.start), (true, Some(Start::Cold)));
    let [held] = &plugin.residency[..] else {
        panic!("{:?}", plugin.residency);
    };
    assert_eq!(held.revision, revision(&second));
    let fresh = plugin.succeed(work("hf://test/two", &["hi"]));
    assert_eq!((fresh.in_place, fresh.results), (false, second.results));

    let deeper = Shape {
        layers: 3,
        ..Shape::TINY
    };
    SeededLlama::new(deeper).write(&folder).unwrap();
    assert!(!plugin.succeed(ask()).in_place);
    assert_eq!(plugin.holds(Tier::Gpu), ["model", "two"]);
}

#[test]
fn a_bad_revision_leaves_the_old_one_serving() {
    let sandbox = Sandbox::new();
    let folder = sandbox.path("pvcs/data/model");
    let weights = folder.join("model.safetensors");
    save(&folder, 1);
    let (_worker, mut plugin) = start_with_pvcs(&sandbox);
    plugin.max_resident_models = 1;
    let first = plugin.succeed(ask());

    let spoil = || {
        let mut bytes = fs::read(&weights).unwrap();
        *bytes.last_chunk_mut().unwrap() = [0xff; 2];
        fs::write(&weights, bytes).unwrap();
    };
    let spoil_another_shape = || {
        let shape = Shape {
            layers: 1,
            ..Shape::TINY
        };
        SeededLlama::new(shape).write(&folder).unwrap();
        spoil();
    };
    let damages: [(&dyn Fn(), &str); 4] = [
        (&spoil, "a NaN"),
        (&spoil_another_shape, "a NaN"),
        (&|| _ = cut_in_half(&weights), "cut off"),
        (
            &|| fs::write(folder.join("tokenizer.json"), "{").unwrap(),
            "tokenizer.json",
        ),
    ];
    for (damage, cause) in damages {
        save(&folder, 2);
        damage();
        assert_fails(plugin.run("bad", ask()), &Reason::CorruptModel, cause);
        assert_eq!(plugin.residency[0].revision, revision(&first));
        let old = plugin.succeed(resumed(&first));
        assert_eq!(
            (old.start, &old.results),
            (Some(Start::Warm), &first.results)
        );
    }
}

#[test]
fn a_running_job_keeps_its_revision_beside_a_new_one_until_it_ends() {
    let sandbox = Sandbox::new();
    let folder = sandbox.path("pvcs/data/model");
    save(&folder, 1);
    fs::write(sandbox.path("pvcs/data/in.jsonl"), requests(2)).unwrap();
    let (_worker, mut plugin) = start_with_pvcs(&sandbox);
    let mut job = Job::new("pvc://data");
    job.work = work(ON_PVC, &[]);
    let job = job.prepared(&mut plugin);
    let first = plugin.succeed(job.range(0, 1));

    save(&folder, 2);
    let second = plugin.succeed(ask());
    save(&folder, 3);
    let third = plugin.succeed(ask());
    assert_eq!((second.in_place, third.in_place), (false, true));
    assert_eq!(plugin.succeed(job.range(1, 2)).start, Some(Start::Warm));
    let listed: Vec<_> = plugin.residency.iter().map(|it| &it.revision).collect();
    assert_eq!(listed, [revision(&third)]);

    plugin.succeed(job.finalize(None));
    assert_fails(
        plugin.run("t", resumed(&first)),
        &Reason::ModelChanged,
        "changed",
    );
    assert_eq!(plugin.succeed(ask()).start, Some(Start::Warm));
    let lines = read_json_lines(&sandbox.path("pvcs/data/out.jsonl"));
    let named = lines
        .iter()
        .map(|line| &line["response"]["body"]["system_fingerprint"]);
    assert_eq!(named.collect::<Vec<_>>(), [revision(&first); 2]);
}

#[test]
fn a_blend_is_loaded_beside_its_model_unless_it_is_told_or_has_to_replace_it() {
    let sandbox = sandbox_with(&["other"], Shape::TINY);
    let other = "hf://test/other";
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    plugin.max_resident_models = 2;
    let alone = plugin.succeed(work(TINY, &["hi"]));
    let half = plugin.succeed(blend(other, "0.5"));
    assert!(!half.in_place && half.results != alone.results);
    assert_eq!(plugin.succeed(blend(other, "0.5")).start, Some(Start::Warm));

    let whole = plugin.succeed(blend(other, "1"));
    plugin.max_resident_models = 3;
    let none = plugin.succeed(Work {
        evict: vec![blend(other, "1").model_key()],
        ..blend(other, "0")
    });
    assert!(whole.in_place && none.in_place);
    assert_eq!(none.results, alone.results);
    let blends = plugin.residency.iter().map(|it| it.blend.as_ref().unwrap());
    let mut alphas: Vec<_> = blends.map(|blend| blend.alpha.to_string()).collect();
    alphas.sort();
    assert_eq!(alphas, ["0", "0.5"]);

    let other = plugin.succeed(work(other, &["hi"]));
    assert_eq!(whole.results, other.results);
    assert_eq!(
        whole.model.unwrap().blend_revision.unwrap(),
        revision(&other)
    );
}

#[test]
fn a_blend_follows_the_files_of_its_other_model_and_is_refused_before_any_download() {
    let shallow = Shape {
        layers: 1,
        ..Shape::TINY
    };
    let sandbox = sandbox_with(&["shallow"], shallow);
    let (_worker, mut plugin) = start_with_pvcs(&sandbox);
    for (other, cause) in [
        ("hf://test/shallow", "and no model.layers.1"),
        ("hf://test/absent", "not found"),
    ] {
        let refused = plugin.run("t", blend(other, "0.5"));
        assert!(assert_fails(refused, &Reason::InvalidBlend, cause).contains(other));
    }
    assert_eq!(sandbox.weight_downloads(), [0; 0]);

    let folder = sandbox.path("pvcs/data/model");
    save(&folder, 1);
    plugin.succeed(blend(ON_PVC, "0.5"));
    date(&folder.join("model.safetensors"), 2);
    assert!(plugin.succeed(blend(ON_PVC, "0.5")).in_place);
}

#[test]
fn the_batch_command_blends_and_says_what() {
    let sandbox = sandbox_with(&["other"], Shape::TINY);
    let blend = || sandbox.batch(TINY).flag("--blend", "hf://test/other");
    blend().fails_with("--blend-alpha");
    (blend().flag("--blend-alpha", "-0.5")).fails_with("between 0");
    let whole = blend().flag("--blend-alpha", "1.0").succeeds();
    let other = sandbox.batch("hf://test/other").succeeds();
    assert_eq!(whole.text(0), other.text(0));
    assert!(
        whole
            .commit()
            .ends_with(&format!("+blend:1:{}", other.commit()))
    );
}
