//! Keeps `docs/mlb.schema.json` in step with the parser.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{cache, files, healthcheck, image, param, sharing, slurm, source, step, template};

/// A property's own description, or else that of what it refers to.
fn description_of<'s>(property: &'s Value, schema: &'s Value) -> Option<&'s str> {
    property["description"].as_str().or_else(|| {
        let path = property["$ref"].as_str().or(property["anyOf"][0]["$ref"].as_str())?;
        description_of(schema.pointer(&path[1..])?, schema)
    })
}

#[test]
fn the_schema_describes_exactly_the_keys_that_the_parser_takes() {
    let schema: Value =
        serde_json::from_str(include_str!("../../../docs/mlb.schema.json")).unwrap();
    let check = |table: &Value, keys: &[&str]| {
        let properties = table["properties"].as_object().unwrap();
        let named: BTreeSet<_> = properties.keys().map(String::as_str).collect();
        assert_eq!(named, keys.iter().copied().collect());
        assert_eq!(table["additionalProperties"], false, "{keys:?}");
        for (key, property) in properties {
            let described = description_of(property, &schema);
            assert!(described.is_some_and(|text| text.lines().count() == 1), "{key}");
        }
    };
    let tables = &schema["definitions"];
    check(&schema, files::KEYS);
    check(&tables["param"], param::KEYS);
    check(&tables["remote"], sharing::REMOTE_KEYS);
    check(&tables["cache"], cache::KEYS);
    check(&tables["slurm"], &[slurm::PLACEMENT_KEYS, slurm::KEYS].concat());
    check(&tables["slurm_gpu"], slurm::PLACEMENT_KEYS);
    check(&tables["slurm_step"], &[slurm::PLACEMENT_KEYS, slurm::STEP_KEYS].concat());
    check(&tables["config"], image::CONFIG_KEYS);
    check(&tables["healthcheck"], healthcheck::KEYS);
    check(
        &tables["script_step"],
        &[step::SCRIPT_KEYS, step::SHARED_KEYS, template::USING_KEYS].concat(),
    );
    check(
        &tables["dockerfile_step"],
        &[step::DOCKERFILE_KEYS, step::SHARED_KEYS, template::USING_KEYS, &["dockerfile"]].concat(),
    );
    check(&tables["template"], &template::keys());
    check(&tables["package"], &step::package_keys());
    for keys in source::KINDS {
        check(&tables[format!("{}_source", keys[0])], keys);
    }
    assert_eq!(tables["source"]["anyOf"].as_array().unwrap().len(), source::KINDS.len());
}
