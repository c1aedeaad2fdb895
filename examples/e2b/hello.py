from e2b_code_interpreter import Sandbox

with Sandbox.create() as sandbox:
    sandbox.files.write("prices.txt", "3\n4\n")
    print(sandbox.commands.run("wc -l < prices.txt").stdout, end="")
    print(sandbox.run_code("sum(map(int, open('prices.txt')))").text)
