# Run `source bin/activate.fish` in fish, and `deactivate` to undo it.

functions --query deactivate; and deactivate

function deactivate
    set --global --export PATH $_OLD_VIRTUAL_PATH
    if set --query _OLD_VIRTUAL_PYTHONHOME
        set --global --export PYTHONHOME $_OLD_VIRTUAL_PYTHONHOME
    end
    if functions --query _prompt_before_activate
        functions --erase fish_prompt
        functions --copy _prompt_before_activate fish_prompt
    end
    set --erase VIRTUAL_ENV VIRTUAL_ENV_PROMPT _OLD_VIRTUAL_PATH _OLD_VIRTUAL_PYTHONHOME
    functions --erase deactivate _prompt_before_activate
end

set --global --export VIRTUAL_ENV '@FOLDER@'
set --global --export VIRTUAL_ENV_PROMPT (basename $VIRTUAL_ENV)
set --global _OLD_VIRTUAL_PATH $PATH
set --global --export PATH $VIRTUAL_ENV/bin $PATH
if set --query PYTHONHOME
    set --global _OLD_VIRTUAL_PYTHONHOME $PYTHONHOME
    set --erase PYTHONHOME
end
if test -z "$VIRTUAL_ENV_DISABLE_PROMPT"; and functions --query fish_prompt
    functions --copy fish_prompt _prompt_before_activate
    function fish_prompt
        # The user's prompt runs first, as it may show the last command's status.
        set --local own (_prompt_before_activate | string collect)
        printf '(%s) %s' $VIRTUAL_ENV_PROMPT $own
    end
end
