-- Stands in for Torch7: it checks shapes and devices as the real one does, and logs each pass.
-- The variable PACKAGES lists those of cunn and cudnn that are installed.
local Tensor = {}
Tensor.__index = Tensor
local function tensor(shape, device)
  return setmetatable({ shape = shape, device = device }, Tensor)
end
function Tensor:cuda()
  assert(package.loaded.cunn == true, "cuda() needs cunn")
  return tensor(self.shape, "gpu")
end
function Tensor:clone() return tensor(self.shape, self.device) end
function Tensor:fill() return self end
function Tensor:sum() return os.getenv("NAN") and 0 / 0 or 1 end

local function convolution(name)
  return function(inputs, outputs, width, height)
    return { name = name, apply = function(shape)
      assert(shape[2] == inputs, "wrong number of planes")
      return { shape[1], outputs, shape[3] - height + 1, shape[4] - width + 1 }
    end }
  end
end

local nn = { SpatialConvolution = convolution("nn") }
function nn.View(size)
  return { name = "view", apply = function(shape)
    assert(shape[2] * shape[3] * shape[4] == size, "wrong number of elements")
    return { shape[1], size }
  end }
end
function nn.Linear(inputs, outputs)
  return { name = "linear", apply = function(shape)
    assert(#shape == 2 and shape[2] == inputs, "size mismatch")
    return { shape[1], outputs }
  end }
end
function nn.Sequential()
  local model = { layers = {}, device = "cpu" }
  function model:add(layer) table.insert(self.layers, layer) end
  function model:cuda()
    self.device = "gpu"
    return self
  end
  function model:forward(input)
    assert(input.device == self.device, "the input is on another device")
    local shape = input.shape
    for _, layer in ipairs(self.layers) do
      shape = layer.apply(shape)
      io.write(layer.name, " ")
    end
    self.output = tensor(shape, self.device)
    return self.output
  end
  function model:backward(input, gradient)
    assert(gradient.shape == self.output.shape and gradient.device == self.device)
    print("backward " .. self.device)
    return input:clone()
  end
  return model
end

package.loaded.torch = { ones = function(...) return tensor({ ... }, "cpu") end }
package.loaded.nn = nn
for name in os.getenv("PACKAGES"):gmatch("%S+") do
  package.preload[name] = function()
    return name == "cudnn" and { SpatialConvolution = convolution("cudnn") } or nil
  end
end
