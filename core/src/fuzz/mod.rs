//! Entry points for fuzzing recipes and Dockerfiles: none may make its parser, or the expansion of its
//! variables, panic or take much memory. The unit tests and `cargo fuzz` both call these. They make no
//! plan, since that would run a recipe's probes.

#[cfg(test)]
mod tests;

use mlb_store::fuzz::Target;

use crate::dockerfile::Dockerfile;
use crate::dockerfile::state::State;
use crate::error::{Result, TextFile};
use crate::recipe::Recipe;
use crate::recipe::expression::Interpolated;
use crate::recipe::reader::Reader;
use crate::recipe::variable::Scalar;

pub const TARGETS: &[Target] = &[("dockerfiles", dockerfiles), ("recipes", recipes)];

fn check(bytes: &[u8], read: fn(&str) -> Result<()>) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let outcome = read(&text);
    // An error is shown with its span, so that must lie within the text.
    let span = outcome.as_ref().err().and_then(|diagnostic| diagnostic.span.clone());
    assert!(span.is_none_or(|span| span.start <= span.end && span.end <= text.len()));
    outcome.is_ok()
}

fn dockerfiles(bytes: &[u8]) -> bool {
    check(bytes, |text| {
        let file = Dockerfile::parse(text)?;
        let arguments = file.arguments(Default::default(), &file.stages[0])?;
        for stage in &file.stages {
            arguments.base_of(stage)?;
            // A plan is made before the base's config is known.
            for base in [None, Some(Default::default())] {
                let mut state = State::new(&arguments, base);
                stage.instructions.iter().try_for_each(|it| state.apply(it).map(drop))?;
            }
        }
        Ok(())
    })
}

fn recipes(bytes: &[u8]) -> bool {
    check(bytes, |text| {
        let recipe = Recipe::parse(&TextFile { path: "mlb.toml".into(), text: text.into() })?;
        let mut expand = |string: &Interpolated| {
            let values =
                string.variables()?.into_iter().map(|it| (it, Scalar::Text("3.12".into())));
            string.render(&values.collect()).map(Some)
        };
        let reader = &mut Reader::new(&mut expand);
        recipe.settings(reader)?;
        recipe.definitions.iter().try_for_each(|definition| definition.read(reader).map(drop))
    })
}
