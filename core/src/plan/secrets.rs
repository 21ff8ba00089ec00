//! The secrets that a plan knows of.

use std::path::PathBuf;

use mlb_store::secret::Redactor;

use super::{Node, Step};
use crate::dockerfile::action::Action;
use crate::error::Result;
use crate::recipe::step::SecretSource;
use crate::recipe::{Recipe, Spec};
use crate::{Failure, Host};

/// The files that `secrets` and `ssh` name, which no source may carry into an output. Steps that are not planned
/// count too, so that a source is the same for every target.
pub(super) fn files(recipe: &Recipe, nodes: &[Node], host: &Host) -> Result<Vec<PathBuf>> {
    let planned = || nodes.iter().filter_map(Node::step).map(|step| &step.spec);
    let mut secrets = Vec::from_iter(planned().flat_map(|spec| spec.secrets.clone()));
    let mut ssh = Vec::from_iter(planned().flat_map(|spec| spec.ssh.clone()));
    for definition in recipe.definitions.iter().filter(|definition| definition.has_secrets()) {
        if let (Spec::Step(step), _) = definition.read_unexpanded()? {
            secrets.extend(step.secrets);
            ssh.extend(step.ssh);
        }
    }
    let files = secrets.iter().filter_map(|secret| match &secret.source {
        SecretSource::File(written) => Some(written),
        _ => None,
    });
    let all = files.chain(ssh.iter().flat_map(|source| &source.paths));
    Ok(all
        .filter_map(|written| host.locate(written, recipe.folder()).canonicalize().ok())
        .collect())
}

impl Step {
    /// A redactor for the secrets among the step's params, probes and `ARG`s.
    fn redactor_of_values(&self) -> Redactor {
        let mut redactor = Redactor::default();
        for (name, value) in &self.secret_values {
            redactor.add_secret(name, value.as_bytes());
        }
        for (name, value) in self.instruction().iter().flat_map(|part| part.chain.arguments.given())
        {
            redactor.add_variable(name, value);
        }
        redactor
    }

    /// A redactor for those and for the secrets in its variables. It depends on nothing but the step, so every
    /// machine hides the same in a key.
    pub(crate) fn redactor(&self, action: Option<&Action>) -> Redactor {
        let mut redactor = self.redactor_of_values();
        self.spec.env.iter().for_each(|(name, value)| redactor.add_variable(name, value));
        let mut written = Redactor::default();
        written.add_found_in("in its script", &self.spec.run);
        if let Some(Action::Run(run)) = action {
            written.add_found_in("in its command", &run.command.join(" "));
            run.env.iter().for_each(|(name, value)| written.add_variable(name, value));
        }
        // A script that spells a value out may well mean to write it, so that is masked but not refused.
        redactor.mask_all_of(written);
        redactor
    }

    /// Checks a text that gets into an output without a command, such as a heredoc.
    pub(crate) fn refuse_secrets_in(&self, what: &str, text: &str) -> Result<(), Failure> {
        match self.redactor_of_values().find(text.as_bytes())? {
            None => Ok(()),
            Some(name) => Err(Failure::new(format!(
                "{what} would hold the secret {name}; pass it in `secrets` or with --secret, or rename it if it is none"
            ))),
        }
    }
}
