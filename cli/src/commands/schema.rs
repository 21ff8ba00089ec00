use crate::args::Args;
use crate::error::CliError;
use crate::json::Reply;
use crate::terminal::print;

const SCHEMA: &str = include_str!("../../../docs/mlb.schema.json");

pub(super) fn schema(args: &Args, reply: &mut Reply) -> Result<(), CliError> {
    if args.json {
        let schema: serde_json::Value = serde_json::from_str(SCHEMA).expect("the tests parse it");
        reply.set("schema", schema);
    } else {
        print(SCHEMA.trim_end());
    }
    Ok(())
}
