//! The commands that an installation runs, each as a step of its own within the one that installs.

use std::fmt::Write as _;
use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;
use mlb_fetchers::{Prefix, Unpacked};
use mlb_store::{Checkout, Isolation, Key, Provenance, StepLabel};

use super::Installer;
use super::packages::Item;
use super::parts::{Part, SharedPart};
use crate::error::Failure;
use crate::host::quoted;
use crate::key::Fact;
use crate::plan::{NodeId, Step};
use crate::runner::{BuildSpec, CacheEffects, Checkouts, Input, ResolvedInputs, Share};
use crate::sandbox::layout;
use crate::tiers::Upload;

/// Stands for the node of a tree that the recipe does not have.
const NO_NODE: NodeId = NodeId::MAX;

pub(super) struct Scripts<'a> {
    installer: &'a Installer<'a>,
    effects: &'a mut CacheEffects,
    /// The conda packages, without bytecode.
    conda: Vec<Unpacked>,
    /// The log of the whole installation, which holds those of its commands.
    log: fs::File,
}

/// A command that is being put together.
pub(super) struct Script {
    pub(super) spec: BuildSpec,
    checkouts: Checkouts,
}

impl Script {
    /// Adds a declared fact.
    pub(super) fn declare(&mut self, name: impl Into<String>, value: impl ToString) {
        let keyed = &mut self.spec.keyed;
        keyed.derivation.set(name, value);
        keyed.key = keyed.derivation.key();
    }

    /// Shows it a tree in place of any other there. Its `bin` comes first on `PATH`.
    pub(super) fn mount(&mut self, place: &str, checkout: &Checkout) {
        let (mounted, tree) = (&mut self.spec.inputs.mounted, checkout.tree.id());
        mounted.retain(|input| input.place != place);
        mounted.insert(
            0,
            Input {
                id: NO_NODE,
                place: place.into(),
                is_image: false,
                moved_from: None,
                is_known_to_base: false,
                checkout: tree,
            },
        );
        self.checkouts.insert(tree, checkout.clone());
    }
}

/// The script that runs what conda runs after linking these packages. It is empty if none has anything.
pub(super) fn post_link(packages: &[Item]) -> String {
    let mut script = String::new();
    for (path, parts) in packages.iter().filter_map(|item| item.unpacked.post_link_script()) {
        let [name, version, build] = parts;
        let (name, version) = (quoted(name), quoted(version));
        let number = build.rsplit('_').next().filter(|it| it.parse::<u32>().is_ok()).unwrap_or("0");
        let variables = format!(
            "PREFIX=$out CONDA_PREFIX=$out PKG_NAME={name} PKG_VERSION={version} PKG_BUILDNUM={number}"
        );
        let _ = writeln!(script, "echo {name}; {variables} bash {}", quoted(&path));
    }
    script
}

impl<'a> Scripts<'a> {
    pub(super) fn new(
        installer: &'a Installer,
        conda: &[Item],
        effects: &'a mut CacheEffects,
    ) -> Result<Self, Failure> {
        let log = installer.tiers.store.create_log(installer.spec.keyed.key)?;
        Ok(Self {
            installer,
            effects,
            conda: conda.iter().map(|item| item.unpacked.clone()).collect(),
            log,
        })
    }

    pub(super) fn keep_log(&self, key: Key) -> Result<(), Failure> {
        Ok(self.installer.tiers.store.keep_log(key, self.log.path())?)
    }

    /// Where commands find the environment's Python. A base works only at its own place; anything else
    /// has one place in all projects, which can then share the wheels that they build.
    pub(super) fn place_of_python(&self) -> &'a str {
        let view = &self.installer.spec.step.view;
        if view.base.is_some() { &view.place } else { layout::BUILD_ENVIRONMENT }
    }

    /// The base with the conda packages and these wheels, for [`Self::place_of_python`].
    pub(super) fn environment(&self, wheels: &[&Unpacked]) -> Result<Checkout, Failure> {
        let base = self.installer.base();
        if let Some(base) = base.filter(|_| self.conda.is_empty() && wheels.is_empty()) {
            return Ok(base.clone());
        }
        let (place, below) = (self.place_of_python(), base.map(|base| base.tree.id().to_string()));
        let input =
            format!("{place} {} {}", below.unwrap_or_default(), self.describe_environment(wheels));
        let part = SharedPart::new("python", "build environment", input);
        if let Some(known) = self.installer.find_in_store(&part)? {
            return Ok(known.checkout);
        }
        let mut prefix = Prefix::new(&self.installer.sources.fetcher, place, base)?;
        prefix.add_conda(&Vec::from_iter(&self.conda))?;
        wheels.iter().try_for_each(|wheel| prefix.add_wheel(wheel))?;
        Ok(self.installer.keep(&part, prefix.finish(&[])?, Isolation::Fetched)?.checkout)
    }

    /// Identifies [`Self::environment`] apart from its base, without making it.
    pub(super) fn describe_environment(&self, wheels: &[&Unpacked]) -> String {
        let trees = self
            .conda
            .iter()
            .chain(wheels.iter().copied())
            .map(|it| it.files.tree.id().to_string());
        mlb_store::FileId::of(String::from_iter(trees).as_bytes()).to_string()
    }

    /// `name` tells its results from those of the installation's other commands.
    pub(super) fn prepare(&self, name: &str, step: Step) -> Result<Script, Failure> {
        let Installer { plan, keys, spec: outer, outputs, here, .. } = self.installer;
        let output_of = |id| &outputs[&id];
        let keyed =
            keys.resolve(&step, output_of, step.uses_host_ids() && keys.host.has_one_id())?;
        let label = StepLabel {
            step: format!("{}:{name}", outer.subject.label.step),
            ..outer.subject.label.clone()
        };
        let mut spec = BuildSpec {
            inputs: ResolvedInputs::gather(&step, plan, output_of),
            provenance: Provenance {
                reason: outer.provenance.reason.clone(),
                ..Provenance::default()
            },
            name: format!("{}:{name}", outer.name),
            subject: outer.subject.clone(),
            cache_settings: outer.cache_settings.clone(),
            project: outer.project.clone(),
            failed_build: None,
            interrupt: outer.interrupt.clone(),
            step,
            keyed,
        };
        spec.subject.label = label;
        Ok(Script { spec, checkouts: (*here).clone() })
    }

    fn share_for(&self, script: &Script) -> Result<Share, Failure> {
        let (share, step) = (self.installer.share, &script.spec.step);
        let refusal =
            step.runs_in_image().then(|| self.installer.runner.sandboxes.refusal_of_images());
        refusal.flatten().map_or(
            Ok(Share { gpus: if step.spec.gpus > 0 { share.gpus } else { 0 }, ..share }),
            Err,
        )
    }

    /// The command's result from the store or a remote, unless the step is being rebuilt.
    pub(super) fn find(&self, Script { spec, .. }: &Script) -> Result<Option<Part>, Failure> {
        let Installer { keys, spec: outer, .. } = self.installer;
        match outer.provenance.is_rebuild() {
            true => Ok(None),
            false => self.installer.find(&spec.subject, &keys.query(&spec.step, &spec.keyed)),
        }
    }

    pub(super) fn run(&mut self, script: &Script) -> Result<Part, Failure> {
        let mut effects = CacheEffects::default();
        let outcome = self.installer.runner.run(
            &script.spec,
            &script.checkouts,
            self.share_for(script)?,
            &mut effects,
        );
        self.effects.add(effects);
        let store = self.installer.tiers.store;
        let log: Option<PathBuf> =
            outcome.as_ref().map_or_else(|it| it.log.clone(), |it| Some(store.log_path(it.key?)));
        if let Some(log) = log {
            io::copy(&mut fs::File::open(log)?, &mut self.log)?;
        }
        let part = Part::of(outcome?).expect("a cached step has a result, and its files");
        // It is pushed even if a later package fails.
        let is_shared = self.installer.spec.step.spec.cache;
        self.effects.by_products.extend(is_shared.then(|| Upload::ByProduct(part.result.clone())));
        Ok(part)
    }

    /// Runs a command that has no result of its own. See `StepRunner::run_aside`.
    pub(super) fn run_aside(&self, script: &Script, exchange: &Path) -> Result<Isolation, Failure> {
        self.installer.runner.run_aside(
            &script.spec,
            &script.checkouts,
            self.share_for(script)?,
            exchange,
        )
    }

    /// Runs a [`post_link`] script in a prefix, and gives the prefix as it leaves it.
    pub(super) fn run_post_link(
        &mut self,
        prefix: &Checkout,
        script: String,
    ) -> Result<Part, Failure> {
        let (place, mut step) =
            (&self.installer.spec.step.view.place, self.installer.installation.plain.clone());
        (step.spec.run, step.view.place, step.view.workdir) =
            (script, place.clone(), place.clone());
        step.view.has_default_workdir = false;
        let mut script = self.prepare("post-link", step)?;
        script.declare(Fact::Base, prefix.tree.id());
        script.spec.inputs.mounted.retain(|input| input.place != *place);
        script.spec.inputs.base = Some(prefix.tree.id());
        script.checkouts.insert(prefix.tree.id(), prefix.clone());
        let part = self.find(&script)?.map_or_else(|| self.run(&script), Ok);
        part.map_err(|failure| failure.within("a conda package's post-link script has failed"))
    }
}
